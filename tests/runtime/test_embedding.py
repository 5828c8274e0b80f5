"""What a program that embeds fewstep relies on: runs, tasks, arrays, embeddings and processes."""

import asyncio
import multiprocessing
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import fewstep
from fewstep.metrics import psnr
from tests.reference import reference_picture, reference_pipeline

QUICK = {"num_inference_steps": 3, "max_sequence_length": 8, "seed": 1}
FRAMES = np.random.default_rng(0).integers(0, 256, (2, 32, 48, 3), np.uint8)


@pytest.fixture(scope="module")
def pipeline(models):
    with fewstep.load(models.bundle("tiny"), device="cpu") as pipeline:
        yield pipeline


def is_free(pipeline):
    thread = threading.Thread(target=pipeline.generate, args=["b"], kwargs=QUICK, daemon=True)
    thread.start()
    thread.join(30)
    return not thread.is_alive()


def test_a_run_gives_steps_and_then_the_picture_of_generate(pipeline):
    with pipeline.start("a", **QUICK) as run:
        first = next(run)
        assert (first.index, first.total, first.preview()[0].size) == (0, 3, (64, 64))
        with ThreadPoolExecutor(1) as other:
            result = other.submit(run.finish).result()
    assert result.images[0].tobytes() == pipeline.generate("a", **QUICK).images[0].tobytes()
    assert run.finish() is result
    with pytest.raises(fewstep.FewstepError, match="Step 0 has passed"):
        first.preview()


def test_leaving_a_run_frees_the_device_and_its_tensors(pipeline):
    tensors = []

    def watch(name, inputs, run):
        outputs = run(inputs)
        tensors.extend(weakref.ref(tensor) for tensor in outputs.values() if name in ("conditioning", "step"))
        return outputs

    with pipeline.executor.hooked(watch), pipeline.start("a", **QUICK) as run:
        step = next(run)
    assert step.index == 0
    assert not any(tensor() is not None for tensor in tensors)
    assert is_free(pipeline)
    with pytest.raises(fewstep.Cancelled, match="closed"):
        run.finish()
    for _ in pipeline.start("a", **QUICK):
        break
    assert is_free(pipeline)


def test_a_cancelled_task_stops_between_steps_and_a_waiting_one_never_starts(pipeline):
    steps, begun, go_on = [], threading.Event(), threading.Event()

    def watch(step):
        steps.append(step.index)
        begun.set()
        go_on.wait(30)

    async def scenario():
        running = asyncio.create_task(pipeline.generate_async("a", callback_on_step_end=watch, **QUICK))
        await asyncio.to_thread(begun.wait, 30)
        waiting = asyncio.create_task(pipeline.generate_async("a", callback_on_step_end=watch, **QUICK))
        await asyncio.sleep(0.05)
        for task in (waiting, running):
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
        go_on.set()
        return await pipeline.generate_async("a", **QUICK)

    assert asyncio.run(scenario()).images[0].tobytes() == pipeline.generate("a", **QUICK).images[0].tobytes()
    assert steps == [0]


def test_a_callback_that_would_never_be_awaited_is_refused(pipeline):
    with pytest.raises(fewstep.RequestError, match="nothing would await it"):
        asyncio.run(pipeline.generate_async("a", callback_on_step_end=asyncio.Queue().put, **QUICK))


def test_closing_in_a_callback_ends_the_run_and_loads_nothing(models):
    pipeline = fewstep.load(models.bundle("tiny"), device="cpu")
    with pytest.raises(fewstep.FewstepError, match="closed"):
        pipeline.generate("a", callback_on_step_end=lambda _: pipeline.close(), **QUICK)
    assert not pipeline.executor.loaded


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_what_to_do(pipeline):
    context = multiprocessing.get_context("fork")
    said = context.SimpleQueue()

    def child():
        try:
            pipeline.generate("a", **QUICK)
        except fewstep.FewstepError as error:
            pipeline.close()
            said.put(str(error))

    with pipeline.start("a", **QUICK) as run:
        next(run)
        (process := context.Process(target=child, daemon=True)).start()
        process.join(30)
    assert process.exitcode == 0
    assert "spawn" in said.get()


@pytest.mark.parametrize("backend", ["onnxruntime", "xla"])
def test_every_output_type_holds_the_same_pictures(models, backend):
    options = QUICK | {"width": 32, "height": 32, "num_images_per_prompt": 17 if backend == "onnxruntime" else 1}
    with fewstep.load(models.bundle("tiny"), backend=backend, device="cpu") as pipeline:
        made = {kind: pipeline.generate("a", output_type=kind, **options) for kind in ("pil", "np", "device", "latent")}
    pixels = np.stack(made["pil"].images)
    assert np.array_equal(torch.from_dlpack(made["device"].images).numpy(), pixels)
    assert made["np"].images.dtype == np.float32
    np.testing.assert_allclose(made["np"].images, pixels / 255, atol=1e-6)
    assert np.array_equal(np.from_dlpack(made["latent"].images), made["pil"].latents)


@pytest.mark.parametrize("library", [torch.from_numpy, jnp.asarray, np.asarray, list, lambda x: list(jnp.asarray(x))])
def test_a_batch_of_frames_gives_the_pictures_of_each_alone(pipeline, library):
    together = pipeline.generate("a", image=library(FRAMES), **QUICK).images
    for at, frame in enumerate(FRAMES):
        assert psnr(together[at], pipeline.generate("a", image=frame, **QUICK | {"seed": 1 + at}).images[0]) >= 70


def test_a_video_loop_downloads_only_checksums(pipeline, monkeypatch):
    sizes, backend = [], pipeline.executor.backend
    monkeypatch.setattr(backend, "download", lambda tensor: sizes.append(tensor.size) or tensor)
    frames = pipeline.generate("a", image=torch.from_numpy(FRAMES), output_type="device", **QUICK).images
    assert frames.shape == FRAMES.shape
    assert set(sizes) == {1}


def test_a_second_pass_from_latents_is_diffusers(models):
    options = {"num_inference_steps": 4, "guidance_scale": 4.0, "seed": 2}
    with fewstep.load(models.bundle("tiny:sdxl"), device="cpu") as pipeline:
        latents = pipeline.generate("a", output_type="latent", **options).images
        picture = pipeline.generate("b", image=latents, strength=0.5, **options).images[0]
    expected = reference_picture(
        models.checkpoint("tiny:sdxl"), "b", image=torch.tensor(latents), strength=0.5, **options
    )
    assert psnr(picture, expected) >= 70


def test_each_picture_may_have_its_own_seed(pipeline):
    options = QUICK | {"width": 32, "height": 32}
    for prompts in ("a", ["a", "b"]):
        result = pipeline.generate(prompts, **options | {"seed": [5, 77]})
        assert result.seeds == [5, 77]
        assert psnr(result.images[1], pipeline.generate(prompts[-1], **options | {"seed": 77}).images[0]) >= 70


@pytest.mark.parametrize(
    ("model", "t5"), [("sd15", True), ("sdxl", True), ("sd35-medium", True), ("sd35-medium", False), ("flux-dev", True)]
)
def test_diffusers_embeddings_give_the_prompts_picture(models, model, t5):
    theirs, texts = reference_pipeline(models.checkpoint(f"tiny:{model}"), t5=t5), {"prompt": ["a fox", "an owl"]}
    texts |= {} if model == "flux-dev" else {"negative_prompt": ["x", ""]}
    names = ["prompt_embeds", "negative_prompt_embeds", "pooled_prompt_embeds", "negative_pooled_prompt_embeds"]
    length = {} if model in ("sd15", "sdxl") else {"max_sequence_length": 12}
    more = {
        "sd15": {"num_images_per_prompt": 1, "do_classifier_free_guidance": True},
        "sd35-medium": {"prompt_2": None, "prompt_3": None},
    }.get(model, {})
    with torch.no_grad():
        embeds = theirs.encode_prompt(**texts, **length, **more, device="cpu")
    given = dict(zip(names[::2] if model == "flux-dev" else names, embeds, strict=False))
    options = {"num_inference_steps": 2, "seed": 1, "width": 64, "height": 64}
    with fewstep.load(models.bundle(f"tiny:{model}", t5=t5), device="cpu") as pipeline:
        expected, result = pipeline.generate(**texts, **length, **options), pipeline.generate(**given, **options)
        again = pipeline.generate(**vars(result.settings[1])).images[0]
    assert psnr(np.stack(result.images), np.stack(expected.images)) >= 70
    assert psnr(again, result.images[1]) >= 70


EMBEDS = {"prompt": None, "prompt_embeds": np.zeros((1, 85, 96)), "pooled_prompt_embeds": np.zeros((1, 96))}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output_type": "pt"}, "one of pil, np, latent, device"),
        ({"prompt": ["a", "b"], "seed": [1, 2, 3]}, "3 values for 2 pictures"),
        ({"seed": []}, "^seed has 0 values"),
        ({"seed": range(10**12)}, "^seed has 1,000,000,000,000 values"),
        ({"prompt": ["a"] * 600, "num_images_per_prompt": 2}, "^num_images_per_prompt is 2; with 600 prompts"),
        ({"image": [FRAMES[0], torch.from_numpy(FRAMES[1])]}, "^image differs in number, size or kind"),
        ({"image": [FRAMES[0], FRAMES[1, :16]]}, "2 sizes"),
        ({"image": torch.zeros(1, 3, 32, 32)}, "takes 16 channels"),
        ({"image": torch.zeros(1, 32, 32, 3)}, "give uint8 pixels"),
        ({"image": np.zeros((1, 16, 4, 4)), "width": 64}, "never resized"),
        (EMBEDS | {"prompt": "a"}, "only one of the two"),
        (EMBEDS | {"prompt_embeds": np.zeros((1, 77, 96))}, "of 1, this bundle takes 78 to 1233 tokens of 96"),
        (EMBEDS | {"pooled_prompt_embeds": None}, "pooled_prompt_embeds has 0 values"),
        (EMBEDS | {"prompt_embeds": np.full((85, 96), np.nan)}, "no NaN"),
        (EMBEDS | {"prompt_embeds": torch.zeros(85, 96, requires_grad=True)}, "detach"),
        ({"pooled_prompt_embeds": np.zeros((1, 96))}, "give both"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused(pipeline, options, message):
    with pytest.raises(fewstep.RequestError, match=message):
        pipeline.start(**{"prompt": "a"} | options)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("sd15", {"guidance_scale": 1, "negative_prompt": "x"}),
        ("sd15", {"prompt_2": "x"}),
        ("sd15", {"max_sequence_length": 20}),
        ("lcm-sd15", {"negative_prompt": "x"}),
        ("flux-schnell", {"guidance_scale": 5}),
        ("sd35-medium", {"sigmas": [1, 0.5], "schedule": "even"}),
        ("sd35-medium", {"guidance_scale": 1, "skip_guidance_layers": [0]}),
        ("sd35-medium", {"skip_layer_guidance_scale": 2}),
        ("ddpm-cifar10", {"vae_tiling": True}),
    ],
    ids=str,
)
def test_a_setting_that_has_no_effect_is_named(models, model, options):
    with (
        fewstep.load(models.bundle(f"tiny:{model}"), device="cpu") as pipeline,
        pytest.warns(fewstep.IgnoredSettingWarning) as caught,
    ):
        result = pipeline.generate("", num_inference_steps=2, **options)
    assert [each.message.param for each in caught] == [each.param for each in result.ignored] == [list(options)[-1]]


@pytest.mark.parametrize(("backend", "said"), [("onnxruntime", "made"), ("xla", "forked after xla had started")])
def test_a_forked_child_loads_its_own_or_is_refused_and_ends(models, backend, said):
    script = """if True:
        import os, sys, fewstep
        def make():
            pipeline = fewstep.load(sys.argv[1], backend=sys.argv[2], device="cpu")
            pipeline.generate(num_inference_steps=1)
            return pipeline
        inherited = make()
        if os.fork():
            os.wait()
        else:
            try:
                print(make() and "made", flush=True)
            except fewstep.FewstepError as error:
                print(error, flush=True)
                os._exit(0)
    """
    command = [sys.executable, "-c", script, models.bundle("tiny:ddpm-cifar10"), backend]
    threaded = os.environ | {"ORT_INTRA_OP_NUM_THREADS": "2"}
    assert said in subprocess.run(command, env=threaded, capture_output=True, text=True, timeout=120).stdout
