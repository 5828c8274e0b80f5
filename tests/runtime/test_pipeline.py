import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image

import fewstep
from fewstep.metrics import psnr
from fewstep.request.settings import resolve
from fewstep.stages import prompts

QUICK = {"num_inference_steps": 2, "max_sequence_length": 8, "seed": 1}


@pytest.fixture(scope="module")
def pipeline(models):
    with fewstep.load(models.bundle("tiny"), device="cpu") as pipeline:
        yield pipeline


@pytest.fixture
def runs(pipeline, monkeypatch):
    """The name and inputs of each graph that the pipeline runs."""
    calls, run = [], pipeline.executor.run
    monkeypatch.setattr(
        pipeline.executor, "run", lambda name, inputs: calls.append((name, inputs)) or run(name, inputs)
    )
    return calls


@pytest.mark.parametrize("sampler", ["euler", "lcm"])
def test_a_picture_does_not_depend_on_its_batch(pipeline, sampler):
    options = QUICK | {"sampler": sampler, "width": 32, "height": 32}
    batch = pipeline.generate(["a", "b"], negative_prompt=["x", "y"], num_images_per_prompt=9, **options)
    assert batch.seeds == list(range(1, 19))
    for at in (0, 8, 9, 17):  # the last is in a second batch
        alone = pipeline.generate("ab"[at // 9], negative_prompt="xy"[at // 9], **options | {"seed": 1 + at})
        assert psnr(batch.images[at], alone.images[0]) >= 70


def test_pictures_with_different_guidance_share_a_batch(pipeline):
    pictures = [pipeline.prepare("a", guidance_scale=scale, **QUICK)[0] for scale in (2.0, 9.0)]
    for picture, image in zip(pictures, pipeline.render(pictures).images, strict=True):
        assert psnr(image, pipeline.render([picture]).images[0]) >= 70


def test_threads_get_the_pictures_of_serial_requests(pipeline):
    requests = [
        QUICK | {"width": 32 + 16 * (at % 3), "seed": at, "sampler": ["euler", "lcm"][at % 2]} for at in range(12)
    ]

    def picture(options):
        return pipeline.generate(f"prompt {options['seed']}", **options).images[0].tobytes()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(picture, requests)) == [picture(options) for options in requests]


def test_a_request_waits_for_the_batch_on_the_device_and_not_for_the_next(pipeline):
    order, waiting = [], []

    def first_step(step):
        if not waiting:
            waiting.append(
                pool.submit(pipeline.generate, "b", callback_on_step_end=lambda _: order.append("b"), **QUICK)
            )
            wait(waiting, timeout=0.3)
        order.append("a")

    with ThreadPoolExecutor(1) as pool:
        pipeline.generate("a", callback_on_step_end=first_step, num_images_per_prompt=17, width=32, height=32, **QUICK)
    assert order == ["a", "a", "b", "b", "a", "a"]


def test_a_request_takes_the_defaults_that_its_bundle_stores(pipeline):
    stored = {"sampler": "lcm", "schedule": "even", "num_inference_steps": 3, "shift": 1.5, "guidance_scale": 0}
    manifest = pipeline.bundle.manifest
    (picture,) = resolve(replace(manifest, defaults=replace(manifest.defaults, **stored)), "a", {})
    assert {name: getattr(picture, name) for name in stored} == stored


@pytest.mark.parametrize(("guidance_scale", "rows"), [(0.0, 1), (1.0, 1), (1.5, 2)])
def test_low_guidance_skips_the_unconditional_pass(pipeline, runs, guidance_scale, rows):
    pipeline.generate("a", guidance_scale=guidance_scale, **QUICK)
    assert [len(inputs["latents"]) for name, inputs in runs if name == "denoiser"] == [rows, rows]


def test_prompts_are_cached_within_a_bound(pipeline, runs, monkeypatch):
    monkeypatch.setattr(prompts, "CACHED_PROMPTS", 2)
    pipeline.stages.encoder.clear()
    for prompt in ["a", "a", "b", "a", "c", "b"]:
        pipeline.generate(prompt, guidance_scale=1, **QUICK)
    assert [name for name, _ in runs].count("t5") == 4  # a, b, c, and b again


def test_the_loop_copies_only_noise_and_that_behind_a_queued_evaluation(pipeline, runs, monkeypatch):
    backend = pipeline.executor.backend
    for name in ("upload", "download"):
        copy = getattr(backend, name)
        monkeypatch.setattr(backend, name, lambda x, name=name, copy=copy: runs.append((name, None)) or copy(x))
    pipeline.generate("a", **QUICK | {"sampler": "lcm", "num_inference_steps": 4})
    names = [name for name, _ in runs]
    assert names[names.index("denoiser") :][:11] == ["denoiser", "upload", "step"] * 3 + ["denoiser", "step"]


def test_the_cpu_sums_no_padding(pipeline, runs):
    pipeline.generate("a", **QUICK)
    assert [len(inputs["weights"]) for name, inputs in runs if name == "step"] == [1, 3, 3]


def test_a_callback_sees_each_step_and_can_cancel(pipeline):
    seen = []
    result = pipeline.generate(
        "a",
        callback_on_step_end=lambda step: seen.append((step.index, step.total, step.latents(), step.preview())),
        **QUICK,
    )
    assert [step[:2] for step in seen] == [(0, 2), (1, 2)]
    np.testing.assert_array_equal(seen[-1][2], result.latents)
    assert psnr(seen[-1][3][0], result.images[0]) >= 70

    with pytest.raises(fewstep.Cancelled, match="step 1 of 2"):
        pipeline.generate("a", callback_on_step_end=fewstep.Step.cancel, **QUICK)
    assert pipeline.generate("a", **QUICK).images[0].tobytes() == result.images[0].tobytes()


def test_the_result_says_which_encoder_cut_what(pipeline):
    result = pipeline.generate(["a", "abcdefghij"], negative_prompt="x " * 75 + "end", **QUICK)
    cuts = {(cut.picture, cut.encoder, cut.negative): cut.text for cut in result.truncated}
    assert cuts[1, "t5", False] == "ghij"
    assert cuts[0, "clip_l", True] == cuts[1, "clip_g", True] == "end"
    assert (0, "t5", False) not in cuts


def test_a_png_carries_the_settings_that_make_it_again(pipeline, tmp_path):
    image = pipeline.generate('雪 "fox"\n', sigmas=[1.0, 0.4], max_sequence_length=8).images[0]
    for name in ("first.png", "second.png"):
        image.save(tmp_path / name)
        with Image.open(tmp_path / name) as saved:
            settings = json.loads(saved.text["fewstep"])["settings"]
    assert pipeline.generate(**settings).images[0].tobytes() == image.tobytes()


def test_the_even_schedule_ends_where_turbo_checkpoints_do(pipeline):
    def last_sigma(schedule):
        steps = []
        pipeline.generate(
            "a", callback_on_step_end=steps.append, **QUICK | {"num_inference_steps": 4, "schedule": schedule}
        )
        return steps[-1].timestep / 1000

    assert last_sigma("even") == pytest.approx(0.5)
    assert last_sigma("diffusers") == pytest.approx(0.0089, abs=1e-4)


@pytest.mark.parametrize("backend", ["onnxruntime", "xla"])
def test_low_memory_holds_one_network_at_a_time(models, pipeline, backend):
    held = []
    with fewstep.load(models.bundle("tiny"), backend=backend, device="cpu", low_memory=True) as frugal:
        networks, run = frugal.executor, frugal.executor.run

        def watched(name, inputs):
            outputs = run(name, inputs)
            held.append(sum(networks.graphs[name].weights is not None for name in networks.loaded))
            return outputs

        networks.run = watched
        image = frugal.generate("a", **QUICK).images[0]
    assert max(held) == 1
    assert not networks.loaded
    assert psnr(image, pipeline.generate("a", **QUICK).images[0]) >= 70


def test_a_closed_pipeline_says_so(models):
    pipeline = fewstep.load(models.bundle("tiny"), device="cpu", low_memory=True)
    pipeline.close()
    pipeline.close()
    with pytest.raises(fewstep.FewstepError, match="closed"):
        pipeline.generate("a")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"width": 70}, "width is 70; it must be a multiple of 16. Try 64 or 80"),
        ({"height": 10**9}, "height is 1000000000; .* from 16 to 384"),
        ({"width": 64.0}, "whole number"),
        ({"num_inference_steps": 0}, "from 1 to 1000"),
        ({"guidance_scale": float("nan")}, "guidance_scale is nan"),
        ({"guidance_scale": -1}, "from 0 to 100"),
        ({"seed": -1}, "seed is -1"),
        ({"seed": True}, "seed is True"),
        ({"sampler": "lms"}, "must be one of .*euler"),
        ({"shift": 0}, "shift is 0"),
        ({"sigmas": [0.5, 0.7]}, "must fall"),
        ({"sigmas": [1.0, 0.0]}, "above 0"),
        ({"sigmas": [1.0], "num_inference_steps": 2}, "give only one"),
        ({"clip_skip": 3}, "from 0 to 2"),
        ({"max_sequence_length": 513}, "from 1 to 512"),
        ({"negative_prompt": ["a", "b"], "prompt_2": ["c"]}, "prompt_2 has 1 values and negative_prompt has 2"),
        ({"negative_prompt": "\ud83d"}, "broken character"),
        ({"prompt_3": "a" * 20_001}, "20,001 characters"),
        ({"num_images_per_prompt": 10**6}, "from 1 to 1024"),
        ({"latents": np.zeros((1, 16, 4, 4))}, r"needs \(1, 16, 8, 8\)"),
        ({"latents": np.full((1, 16, 8, 8), np.nan)}, "NaN"),
        ({"callback_on_step_end": 3}, "give a function"),
        ({"plan": "fast"}, "'fast'"),
        ({"guidance_rescale": 0.7}, "guidance_rescale"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_bad_setting_is_refused_before_any_work(pipeline, runs, options, message):
    with pytest.raises(fewstep.RequestError, match=message):
        pipeline.generate("a", **options)
    assert not runs


def test_loras_are_loaded_by_name(models):
    with pytest.raises(fewstep.RequestError, match="give each a name"):
        fewstep.load(models.bundle("tiny"), loras=["a.safetensors"])


def test_numpy_numbers_are_accepted(pipeline):
    (picture,) = pipeline.prepare("a", seed=np.int64(3), guidance_scale=np.float32(2), sigmas=np.array([1, 0.5]))
    assert msgspec.json.decode(msgspec.json.encode([picture.seed, picture.guidance_scale, picture.sigmas])) == [
        3,
        2,
        [1, 0.5],
    ]


def test_generating_imports_no_heavy_library(models):
    script = (
        "import sys, fewstep; fewstep.load(sys.argv[1], device='cpu').generate('a', num_inference_steps=1);"
        "print({'torch', 'diffusers', 'transformers', 'onnx', 'onnx_ir', 'jax', 'ml_dtypes'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, models.bundle("tiny")], text=True) == "set()\n"


def test_the_public_names():
    assert all(hasattr(fewstep, name) for name in fewstep.__all__)
    errors = [
        value
        for name in fewstep.__all__
        if isinstance(value := getattr(fewstep, name), type) and issubclass(value, Exception)
    ]
    assert all(issubclass(error, fewstep.FewstepError) for error in errors)
