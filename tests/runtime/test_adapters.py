"""Requests with ControlNets and an IP-Adapter: what runs when, what shares a batch, and what is refused."""

from collections import Counter

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import fewstep
from fewstep.errors import NonFiniteError, RequestError
from fewstep.metrics import psnr
from fewstep_cli.main import main
from tests.adapters import PROMPT, controlled_bundle, drawn

QUICK = {"seed": 0, "num_inference_steps": 2, "sampler": "euler"}
MAP, OTHER, FACE = drawn(1, 64, 64), drawn(2, 64, 64), drawn(3)


@pytest.fixture(scope="module")
def pipeline(models):
    with fewstep.load(controlled_bundle(models, "sd15"), device="cpu") as loaded:
        yield loaded


def graphs_run(pipeline, **options):
    ran = []
    with pipeline.executor.hooked(lambda name, inputs, run: (ran.append(name), run(inputs))[1]):
        pipeline.generate(PROMPT, **QUICK | options)
    return ran


def test_pictures_are_embedded_once_and_a_controlnet_runs_only_in_its_range(pipeline):
    options = {
        "control_image": {"a": drawn(11, 64, 64), "b": MAP},
        "ip_adapter_image": drawn(12),
        "num_inference_steps": 4,
    }
    options |= {"control_guidance_start": 0.25, "control_guidance_end": 0.75, "controlnet_conditioning_scale": {"b": 0}}
    ran = graphs_run(pipeline, num_images_per_prompt=2, **options)
    stepping = [name for name in ran if name in ("denoiser", "a/controlnet", "b/controlnet")]
    assert stepping == ["denoiser", "a/controlnet", "denoiser", "a/controlnet", "denoiser", "denoiser"]
    assert [Counter(ran)[name] for name in ("a/control_embedder", "a/conditioning", "ip_encoder")] == [1, 1, 1]
    assert not {"a/control_embedder", "ip_encoder"} & set(graphs_run(pipeline, **options))
    assert set(graphs_run(pipeline)) == {"conditioning", "denoiser", "step", "decoder"}


@pytest.mark.parametrize("model", ["sd15", "flux-dev"])
def test_pictures_in_a_batch_keep_their_own_maps_and_scales(models, model):
    requests = [
        {"control_image": {"a": MAP}, "controlnet_conditioning_scale": 0.5, "seed": 1},
        {"control_image": {"a": OTHER}},
    ]
    if model == "sd15":
        requests = [
            requests[0] | {"ip_adapter_image": FACE},
            requests[1] | {"ip_adapter_image": MAP, "ip_adapter_scale": 2},
        ]
    with fewstep.load(controlled_bundle(models, model), device="cpu") as pipeline:
        pictures = [pipeline.prepare(PROMPT, **QUICK | request)[0] for request in requests]
        for picture, image in zip(pictures, pipeline.render(pictures).images, strict=True):
            assert psnr(image, pipeline.generate(**vars(picture)).images[0]) >= 70


@pytest.mark.parametrize(("model", "name"), [("sd15", "a"), ("sd35-medium", "large")])
def test_prompts_of_different_lengths_keep_their_own_maps(models, model, name):
    """The denoiser takes such rows apart. SD 3.5 Large's ControlNet reads no words, and is conditioned on them all."""
    options = {"control_image": [{name: MAP}, {name: OTHER}], "prompt_syntax": "weighted"}
    with fewstep.load(controlled_bundle(models, model), device="cpu") as pipeline:
        result = pipeline.generate(["a fox BREAK in snow", "an owl"], **QUICK | options)
        for picture, image in zip(result.settings, result.images, strict=True):
            assert psnr(image, pipeline.render([picture]).images[0]) >= 70


def test_skip_layer_guidance_is_steered_too(models):
    skipping = {"skip_guidance_layers": [1], "skip_layer_guidance_start": 0, "skip_layer_guidance_stop": 1}
    with fewstep.load(controlled_bundle(models, "sd35-medium"), device="cpu") as pipeline:
        ran = Counter(graphs_run(pipeline, control_image={"a": MAP}, **skipping))
    assert ran["a/controlnet"] == ran["denoiser"] > 2


def test_low_memory_mode_loads_the_denoiser_and_its_controlnets_once(models, monkeypatch):
    with fewstep.load(controlled_bundle(models, "sd15"), device="cpu", low_memory=True) as pipeline:
        backend, loaded = pipeline.executor.backend, []
        monkeypatch.setattr(
            backend, "load", lambda graph, load=backend.load: (loaded.append(graph.digest), load(graph))[1]
        )
        pipeline.generate(PROMPT, control_image={"a": MAP, "b": MAP}, **QUICK)
        assert len(loaded) == len(set(loaded))
        assert not {"denoiser", "a/controlnet"} & pipeline.executor.loaded.keys()


@pytest.mark.parametrize("culprit", ["a/controlnet", "denoiser"])
def test_overflow_is_laid_to_the_network_where_it_began(pipeline, culprit):
    backend = pipeline.executor.backend

    def spoil(name, inputs, run):
        nan = (
            {"latents": backend.upload(np.full(inputs["latents"].shape, np.nan, np.float32))} if name == culprit else {}
        )
        return run(inputs | nan)

    with pipeline.executor.hooked(spoil), pytest.raises(NonFiniteError, match=f"The {culprit} network"):
        pipeline.generate(PROMPT, control_image={"a": MAP}, **QUICK)


@given(st.integers(64, 300), st.integers(64, 300), st.sampled_from([{}, {"width": 320}, {"height": 320}]))
def test_a_map_gives_the_size_and_its_settings_can_be_given_back(pipeline, width, height, side):
    (picture,) = pipeline.prepare(PROMPT, control_image={"a": Image.new("L", (width, height))}, **side)
    factor = 320 / (width if "width" in side else height) if side else 1
    assert -1 < width * factor - picture.width < 8
    assert -1 < height * factor - picture.height < 8
    assert pipeline.prepare(**vars(picture)) == [picture]


def test_an_edit_of_any_size_keeps_it(pipeline):
    result = pipeline.generate(PROMPT, image=drawn(4, 75, 67), control_image={"a": drawn(1, 150, 134)}, **QUICK)
    assert result.images[0].size == (75, 67)
    assert pipeline.prepare(**vars(result.settings[0])) == result.settings


def test_a_very_long_ip_picture_is_cut_before_it_is_scaled(pipeline):
    (picture,) = pipeline.prepare(PROMPT, ip_adapter_image=Image.new("RGB", (4_000_000, 1), "red"))
    assert (picture.ip_adapter_image.array == np.full((56, 56, 3), (255, 0, 0))).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"control_image": MAP}, "control_image must give each picture by the name of its ControlNet, from a, b"),
        ({"control_image": {"depth": MAP}}, "control_image .* has no 'depth'. Choose from a, b"),
        ({"control_image": {"a": 7}}, "control_image is 7"),
        ({"control_image": {"a": Image.new("RGBA", (64, 64))}}, "control_image for a has transparent pixels"),
        ({"control_image": {"a": MAP}, "width": 128, "height": 64}, "control_image for a is 64x64, .* would stretch"),
        ({"control_image": {"a": MAP, "b": FACE}}, "control_image for b is 96x64"),
        ({"control_image": {"a": MAP}, "image": FACE}, "control_image for a is 64x64"),
        ({"control_image": {"a": drawn(1, 16, 16)}}, "control_image gives a width of 16; it must be from 64"),
        ({"control_image": [{"a": MAP}, {"a": FACE}]}, "control_image has pictures of 2 sizes"),
        (
            {"control_image": {"a": MAP}, "controlnet_conditioning_scale": [1, 2]},
            "controlnet_conditioning_scale .* name",
        ),
        ({"control_image": {"a": MAP}, "control_guidance_end": {"b": 0.5}}, "control_guidance_end .* no picture for b"),
        ({"control_image": {"a": MAP}, "control_guidance_end": 0.4}, "control_guidance_end .* none of the 2 steps"),
        ({"controlnet_conditioning_scale": 0.5}, "controlnet_conditioning_scale is 0.5; control_image has no picture"),
        ({"ip_adapter_scale": 0.5}, "ip_adapter_scale is 0.5; there is no ip_adapter_image"),
        ({"control_image": {"a": MAP}, "guess_mode": True}, "guess_mode is not a keyword"),
        ({"control_image": [{"a": MAP}, {"b": MAP}]}, "control_image differs in number, size or kind"),
    ],
)
def test_refusals(pipeline, options, message):
    with pytest.raises(RequestError, match=f"^{message}"):
        pipeline.prepare(PROMPT, **QUICK | options)


def test_a_bundle_without_them_says_how_to_add_them(models):
    with fewstep.load(models.bundle("tiny"), device="cpu") as pipeline:
        for name, flag in [("control_image", "--controlnet"), ("ip_adapter_image", "--ip-adapter")]:
            with pytest.raises(RequestError, match=flag):
                pipeline.prepare(PROMPT, **{name: MAP})


def test_the_command(pipeline, tmp_path, monkeypatch):
    def command(*arguments):
        fixed = ["generate", str(pipeline.bundle.root), PROMPT, "--seed=0", "--steps=2", "--sampler=euler", "-oo.png"]
        return CliRunner().invoke(main, [*fixed, *arguments])

    monkeypatch.chdir(tmp_path)
    (tmp_path / "maps").mkdir()
    for image, name in [(MAP, "maps/1.png"), (OTHER, "maps/2.png"), (FACE, "a:b.png")]:
        image.save(name)
    arguments = ["--control=a=maps:0.5", "--control=b=maps/2.png", "--control-end=b=0.5", "--ip-image=a:b.png:0.7"]
    assert command(*arguments).exit_code == 0
    options = {"controlnet_conditioning_scale": {"a": 0.5}, "control_guidance_end": {"b": 0.5}, "ip_adapter_scale": 0.7}
    maps = [{"a": MAP, "b": OTHER}, {"a": OTHER, "b": OTHER}]
    images = pipeline.generate(PROMPT, control_image=maps, ip_adapter_image=FACE, **QUICK | options).images
    assert [psnr(Image.open(f"o-{at + 1}.png"), image) >= 70 for at, image in enumerate(images)] == [True, True]
    for argument, message in [
        ("--control=maps", "must be NAME=PICTURE"),
        ("--control=a=none.png", "'none.png' does not exist"),
        ("--control=c=maps", "--control is ['c']"),
        ("--control-start=0.5", "--control-start is 0.5"),
        ("--control-end=late", "'late' is not a valid float"),
    ]:
        assert message in command(argument).stderr
