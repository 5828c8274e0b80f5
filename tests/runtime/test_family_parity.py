"""Whole pictures of the UNet and FLUX families against diffusers in fp32, with the same seed."""

import functools

import diffusers
import pytest
import torch
from click.testing import CliRunner

import fewstep
from fewstep.metrics import psnr
from fewstep_cli.main import main
from tests.marks import slow
from tests.reference import reference_picture

PROMPT = "a red circle left of a blue square"
FLOORS = {"fp32": 70, "fp16": 45, "bf16": 35}
MODELS = ["sd15", "lcm-sd15", "sdxl", "lcm-sdxl", "flux-schnell", "flux-dev"]
SMALL = {"width": 96, "height": 64, "seed": 7, "num_inference_steps": 4}

expected_picture = functools.cache(reference_picture)


def options_for(model):
    return SMALL | ({"max_sequence_length": 32} if "flux" in model else {})


@pytest.mark.parametrize("precision", ["fp32", slow("fp16")])
@pytest.mark.parametrize("model", MODELS)
def test_published_configs(models, model, precision):
    """diffusers is left to its own guidance scale, so the bundle's default is checked too."""
    name, options = f"published:{model}", options_for(model)
    with fewstep.load(models.bundle(name, precision), backend="onnxruntime", device="cpu") as pipeline:
        for sampler in [None] if "lcm" in model else [None, "lcm"]:
            expected = expected_picture(models.checkpoint(name), PROMPT, sampler=sampler, **options)
            assert psnr(pipeline.generate(PROMPT, sampler=sampler, **options).images[0], expected) >= FLOORS[precision]


@pytest.mark.parametrize(
    ("model", "precision"), [("sd15", "fp32"), slow("lcm-sdxl", "fp16"), ("flux-dev", "fp16"), ("flux-schnell", "bf16")]
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_xla(models, model, precision, device):
    name, options = f"tiny:{model}", options_for(model)
    with fewstep.load(models.bundle(name, precision), backend="xla", device=device) as pipeline:
        picture = pipeline.generate(PROMPT, **options).images[0]
    assert psnr(picture, expected_picture(models.checkpoint(name), PROMPT, **options)) >= FLOORS[precision]


SKIPPING = {"skip_guidance_layers": [0, 2], "skip_layer_guidance_stop": 0.7, "max_sequence_length": 8}


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("sd15", {"negative_prompt": "blurry", "clip_skip": 1}),
        ("sd15", {"width": 72, "height": 104}),
        ("sd15", {"sampler": "dpmpp_2m", "schedule": "karras"}),
        ("sd15", {"sampler": "euler_ancestral", "guidance_scale": 1.0}),
        ("sd15", {"width": 136, "height": 104, "vae_tiling": True}),
        ("lcm-sd15", {"guidance_scale": 2.0}),
        ("sdxl", {}),
        ("sdxl", {"negative_prompt": ""}),
        ("sdxl", {"negative_prompt": "blurry", "negative_prompt_2": "dark", "prompt_2": "a dog", "clip_skip": 1}),
        ("sdxl", {"schedule": "even", "num_inference_steps": 1, "guidance_scale": 0.0}),
        ("lcm-sdxl", {"guidance_scale": 8.0}),
        ("flux-dev", {"prompt_2": "a dog", "guidance_scale": 1.5}),
        ("flux-dev", {"sigmas": [1.0, 0.7, 0.4, 0.1], "width": 32, "height": 160}),
        ("flux-schnell", {"guidance_scale": 5.0, "max_sequence_length": 512}),
        ("sd35-medium", SKIPPING),
        ("sd35-medium", SKIPPING | {"skip_layer_guidance_start": 0.3, "skip_layer_guidance_scale": 1.5}),
        ("sd35-medium", SKIPPING | {"guidance_scale": 1.0}),
    ],
    ids=str,
)
def test_options(models, model, options):
    name, options = f"tiny:{model}", options_for(model) | options
    with fewstep.load(models.bundle(name), device="cpu") as pipeline:
        picture = pipeline.generate(PROMPT, **options).images[0]
    assert psnr(picture, reference_picture(models.checkpoint(name), PROMPT, **options)) >= 70


@pytest.mark.parametrize(
    ("model", "requests"),
    [
        ("lcm-sdxl", [{"guidance_scale": 2.0}, {"guidance_scale": 9.0}]),
        ("sdxl", [{}, {"negative_prompt": ""}]),
        ("flux-dev", [{"guidance_scale": 2.0}, {"guidance_scale": 5.0}]),
        ("sd35-medium", [SKIPPING, SKIPPING | {"skip_guidance_layers": [1]}]),
    ],
)
def test_pictures_in_a_batch_keep_their_own_settings(models, model, requests):
    with fewstep.load(models.bundle(f"tiny:{model}"), device="cpu") as pipeline:
        pictures = [pipeline.prepare(PROMPT, **options_for(model) | request)[0] for request in requests]
        together = pipeline.render(pictures).images
        assert psnr(*together) < 60
        for picture, image in zip(pictures, together, strict=True):
            assert psnr(image, pipeline.render([picture]).images[0]) >= 70


def test_flux_takes_latents_packed_or_not(models):
    name, options, latents = (
        "tiny:flux-dev",
        options_for("flux"),
        torch.randn(1, 16, 8, 12, generator=torch.manual_seed(0)),
    )
    packed = diffusers.FluxPipeline._pack_latents(latents, *latents.shape)
    expected = reference_picture(models.checkpoint(name), PROMPT, latents=packed, **options)
    with fewstep.load(models.bundle(name), device="cpu") as pipeline:
        for given in (latents, packed):
            assert psnr(pipeline.generate(PROMPT, latents=given.numpy(), **options).images[0], expected) >= 70


def test_the_command_says_when_a_negative_prompt_is_not_read(models, tmp_path):
    for model, noted in [("lcm-sd15", True), ("sd15", False)]:
        arguments = [
            models.bundle(f"tiny:{model}"),
            PROMPT,
            "--negative",
            "dark",
            "--steps",
            1,
            "-o",
            tmp_path / "a.png",
        ]
        run = CliRunner().invoke(main, ["generate", *map(str, arguments)])
        assert (run.exit_code, "has no effect" in run.stderr) == (0, noted)


def test_lcm_on_the_even_schedule_takes_dmd2s_timesteps(models):
    options = {"seed": 1, "sampler": "lcm", "guidance_scale": 0, "width": 64, "height": 64}
    expected = reference_picture(models.checkpoint("tiny:sdxl"), "a fox", timesteps=[999, 749, 499, 249], **options)
    with fewstep.load(models.bundle("tiny:sdxl"), device="cpu") as pipeline:
        picture = pipeline.generate("a fox", schedule="even", num_inference_steps=4, **options).images[0]
    assert psnr(picture, expected) >= 70
