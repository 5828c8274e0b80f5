"""Models with no text encoder and no VAE, against diffusers' pipelines."""

import json

import diffusers
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image

import fewstep
from benchmarks.models.random_weights import write_random_model
from fewstep.metrics import psnr
from fewstep_cli.main import main
from fewstep_export.export import export
from tests.marks import slow

CIFAR = "google/ddpm-cifar10-32"


def theirs(pipeline, seed=3, **options):
    pipeline.set_progress_bar_config(disable=True)
    return pipeline(generator=torch.Generator().manual_seed(seed), **options).images[0]


def ours(bundle, backend="onnxruntime", **options):
    with fewstep.load(bundle, backend=backend, device="cpu") as pipeline:
        return pipeline.generate(**{"seed": 3} | options).images[0]


@pytest.mark.parametrize(
    ("unet", "scheduler", "options"),
    [
        ({}, {}, {"class_labels": 7, "num_inference_steps": 1}),
        ({}, {"s_noise": 0.8, "rho": 5, "sigma_data": 0.7}, {"class_labels": 0, "num_inference_steps": 3}),
        (
            {"num_class_embeds": None, "attn_norm_num_groups": None},
            {"clip_denoised": False},
            {"num_inference_steps": 4},
        ),
    ],
)
def test_consistency_models(tmp_path, unet, scheduler, options):
    changes = {"unet": unet, "scheduler": scheduler}
    model = write_random_model("consistency-imagenet64", tmp_path / "model", tiny=True, changes=changes)
    expected = theirs(diffusers.ConsistencyModelPipeline.from_pretrained(model, dtype=torch.float32), **options)
    assert psnr(ours(export(model, tmp_path / "bundle", precision="fp32").root, **options), expected) >= 70


@pytest.mark.parametrize(
    ("kind", "unet"),
    [
        ("DDPMPipeline", {"sample_size": [16, 24], "center_input_sample": True, "add_attention": False}),
        ("DDIMPipeline", {"attention_head_dim": 8, "mid_block_type": None, "time_embedding_dim": 48}),
    ],
)
def test_the_pipelines_class_picks_the_sampler(tmp_path, kind, unet):
    model = write_random_model("ddpm-cifar10", tmp_path / "model", tiny=True, changes={"unet": unet})
    index = model / "model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"_class_name": kind}))
    expected = theirs(getattr(diffusers, kind).from_pretrained(model, dtype=torch.float32), num_inference_steps=4)
    assert psnr(ours(export(model, tmp_path / "bundle", precision="fp32").root, num_inference_steps=4), expected) >= 70


def test_each_picture_has_its_own_class(models):
    with fewstep.load(models.bundle("tiny:consistency-imagenet64"), device="cpu") as pipeline:
        both = pipeline.generate(class_labels=[2, 9], seed=5)
        assert psnr(both.images[1], pipeline.generate(class_labels=9, seed=6).images[0]) >= 70
        assert psnr(both.images[1], pipeline.generate(class_labels=2, seed=6).images[0]) < 40
        picked = pipeline.generate(num_images_per_prompt=3)
        assert len({picture.class_labels for picture in picked.settings}) == 3
        assert psnr(pipeline.generate(**vars(picked.settings[2])).images[0], picked.images[2]) >= 70


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("ddpm-cifar10", {"prompt": "a fox"}, "prompt is 'a fox'; this model reads no text"),
        ("ddpm-cifar10", {"class_labels": 1}, "has no classes"),
        ("ddpm-cifar10", {"width": 32}, "trained at one size, where it is 16"),
        ("ddpm-cifar10", {"sampler": "euler", "clip_sample": True}, "the euler sampler does not clip"),
        ("consistency-imagenet64", {"class_labels": 10}, "from 0 to 9"),
        ("consistency-imagenet64", {"num_inference_steps": 41}, "only 40 timesteps"),
        ("consistency-imagenet64", {"sampler": "ddim"}, "must be one of consistency"),
        ("sd15", {}, "prompt is missing"),
        ("sd15", {"prompt": "a", "sampler": "ddim", "clip_sample": True}, "this model does not clip"),
    ],
)
def test_what_a_model_cannot_take_is_refused(models, model, options, message):
    with pytest.raises(fewstep.RequestError, match=message):
        ours(models.bundle(f"tiny:{model}"), **options)


def test_a_picture_can_be_edited(models):
    image, mask = np.full((16, 16, 3), 200, np.uint8), np.arange(16 * 16).reshape(16, 16) < 128
    edited = np.asarray(ours(models.bundle("tiny:ddpm-cifar10"), image=image, mask_image=mask, num_inference_steps=4))
    assert np.array_equal((edited != image).any(2), mask)


def test_every_command_works_with_no_prompt(models, tmp_path, monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.chdir(tmp_path)
    model = models.checkpoint("tiny:ddpm-cifar10")
    for command in [
        f"export {model} b --sampler ddim --steps 6 --no-clip-sample",
        "calibrate b --precision int8 --pictures 2 --min-psnr 5",
        "tune b --pictures 4 --quick",
        f"verify b --precision fp16 --pictures 1 --reference {model} --min-psnr 5",
        "generate b --precision int8 --plan fast -o out.png",
        "bench b --backend onnxruntime --precision fp16 --runs 1",
        "build b --gpu sm89",
        "pack b packed",
        "inspect packed",
    ]:
        result = CliRunner().invoke(main, command.split(), catch_exceptions=False)
        assert result.exit_code == 0, (command, result.output)
    assert Image.open("out.png").size == (16, 16)


@pytest.mark.hub
@pytest.mark.parametrize("kind", [slow("DDPMPipeline"), "DDIMPipeline"])
def test_the_published_model_gives_diffusers_picture(models, kind):
    bundle = models.once("cifar10-fp32", lambda path: export(CIFAR, path, precision="fp32"))
    expected = theirs(getattr(diffusers, kind).from_pretrained(CIFAR), num_inference_steps=8)
    for backend in ("onnxruntime", "xla"):
        assert psnr(ours(bundle, backend, sampler=kind[:4].lower(), num_inference_steps=8), expected) >= 50


@pytest.mark.hub
@pytest.mark.parametrize(
    ("sampler", "kind", "options"),
    [
        ("unipc", "UniPCMultistepScheduler", {}),
        ("deis", "DEISMultistepScheduler", {}),
        ("dpmpp_2m_sde", "DPMSolverMultistepScheduler", {"algorithm_type": "sde-dpmsolver++"}),
    ],
)
def test_the_multistep_samplers_on_the_published_model(models, sampler, kind, options):
    bundle = models.once("cifar10-fp32", lambda path: export(CIFAR, path, precision="fp32"))
    pipeline = diffusers.DDPMPipeline.from_pretrained(CIFAR)
    pipeline.scheduler = scheduler = getattr(diffusers, kind).from_config(pipeline.scheduler.config, **options)
    if not options:  # this pipeline gives every scheduler a generator
        step = scheduler.step
        scheduler.step = lambda *arguments, generator: step(*arguments)
    assert psnr(ours(bundle, sampler=sampler, num_inference_steps=5), theirs(pipeline, num_inference_steps=5)) >= 70
