"""Whole pictures against diffusers in fp32, with the same seed."""

import numpy as np
import pytest
import torch

import fewstep
from fewstep.metrics import psnr
from tests.marks import slow
from tests.reference import reference_picture

PROMPT = "a red circle left of a blue square"
FLOORS = {"fp32": 70, "fp16": 45, "bf16": 35}
WAYS = [("onnxruntime", "fp32"), ("onnxruntime", "fp16"), *(slow("xla", each) for each in FLOORS)]


@pytest.mark.parametrize(("backend", "precision"), WAYS)
@pytest.mark.parametrize("model", ["sd3-medium", "sd35-medium", "sd35-large"])
def test_published_configs(models, model, backend, precision):
    name = f"published:{model}"
    with fewstep.load(models.bundle(name, precision), backend=backend, device="cpu") as pipeline:
        for width, height in [(64, 64), (96, 48)]:
            for sampler in ["euler", "lcm"]:
                options = {"width": width, "height": height, "sampler": sampler, "seed": 7, "num_inference_steps": 4}
                expected = reference_picture(models.checkpoint(name), PROMPT, **options)
                assert psnr(pipeline.generate(PROMPT, **options).images[0], expected) >= FLOORS[precision]


@pytest.mark.gpu
@pytest.mark.parametrize("precision", FLOORS)
def test_xla_on_a_gpu(models, precision):
    options = {"width": 96, "height": 48, "seed": 7, "num_inference_steps": 4}
    with fewstep.load(models.bundle("tiny", precision), backend="xla", device="cuda") as pipeline:
        picture = pipeline.generate(PROMPT, **options).images[0]
    assert psnr(picture, reference_picture(models.checkpoint("tiny"), PROMPT, **options)) >= FLOORS[precision]


@pytest.mark.parametrize(("precision", "floor"), [slow("fp32", 50), ("fp16", 35)])
@pytest.mark.parametrize("backend", ["onnxruntime", "xla"])
def test_demo_model(models, backend, precision, floor):
    expected = reference_picture(models.checkpoint("demo"), PROMPT, seed=3, max_sequence_length=16)
    with fewstep.load(models.bundle("demo", precision), backend=backend, device="cpu") as pipeline:
        assert psnr(pipeline.generate(PROMPT, seed=3).images[0], expected) >= floor


@pytest.fixture(scope="module")
def pipeline(models):
    with fewstep.load(models.bundle("tiny"), device="cpu") as pipeline:
        yield pipeline


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sampler": "heun"},
        {"sampler": "dpmpp_2m", "num_inference_steps": 6},
        {"sampler": "lcm", "guidance_scale": 1.0},
        {"guidance_scale": 0.0},
        {"shift": 1.5},
        {"sigmas": [1.0, 0.6, 0.1]},
        {"num_inference_steps": 1},
        {"num_inference_steps": 35, "max_sequence_length": 8},
        {"negative_prompt": "blurry", "negative_prompt_2": "dark", "negative_prompt_3": "small"},
        {"prompt_2": "a dog", "prompt_3": "a cat"},
        {"prompt_2": ""},
        {"clip_skip": 1, "negative_prompt": "blurry"},
        {"max_sequence_length": 512},
        {"width": 16, "height": 384},
    ],
    ids=str,
)
def test_options(models, pipeline, options):
    options = {"seed": 11, "num_inference_steps": 3} | options
    expected = reference_picture(models.checkpoint("tiny"), PROMPT, **options)
    assert psnr(pipeline.generate(PROMPT, **options).images[0], expected) >= 70


@pytest.mark.parametrize("sampler", ["euler", "lcm"])
def test_given_latents(models, pipeline, sampler):
    latents = np.random.default_rng(0).standard_normal((1, 16, 8, 8), np.float32)
    options = {"seed": 2, "num_inference_steps": 3, "sampler": sampler}
    expected = reference_picture(models.checkpoint("tiny"), PROMPT, latents=torch.tensor(latents), **options)
    assert psnr(pipeline.generate(PROMPT, latents=latents, **options).images[0], expected) >= 70


@pytest.mark.parametrize("backend", ["onnxruntime", "xla"])
def test_without_t5(models, backend):
    options = {"seed": 5, "num_inference_steps": 3, "max_sequence_length": 100}
    expected = reference_picture(models.checkpoint("tiny"), PROMPT, t5=False, **options)
    with fewstep.load(models.bundle("tiny", t5=False), backend=backend, device="cpu") as pipeline:
        assert psnr(pipeline.generate(PROMPT, **options).images[0], expected) >= 70
