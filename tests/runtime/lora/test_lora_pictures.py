"""Merged and run-time LoRAs against diffusers' `load_lora_weights`."""

import functools
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import diffusers
import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image
from safetensors.numpy import load_file, save_file

import fewstep
from fewstep.errors import CheckpointError
from fewstep.metrics import psnr
from fewstep_calibration.quantize.calibration import calibrate
from fewstep_cli.main import main
from fewstep_export.export import export
from tests.loras import FAMILIES, OPTIONS, PROMPT, diffusers_picture, with_room, write_like_kohya, write_with_diffusers

FLOOR = 65

pytestmark = pytest.mark.filterwarnings("ignore:Already found a `peft_config`")


@pytest.fixture(scope="module")
def files(models, tmp_path_factory):
    """Two LoRAs for a model. diffusers reads no kohya file for SD3, whose names a single file's test covers."""

    @functools.cache
    def write(model, text=False):
        checkpoint, folder = models.checkpoint(model), tmp_path_factory.mktemp("loras")
        first = write_with_diffusers(checkpoint, folder / "a", text=text)
        if model == "tiny":
            return first, write_with_diffusers(checkpoint, folder / "b", seed=1, rank=2, text=text)
        return first, write_like_kohya(checkpoint, folder / "b.safetensors", text=text)

    return write


def fewstep_command(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == 0, result.output


def picture(pipeline, **loras):
    return np.asarray(pipeline.generate(PROMPT, seed=0, loras=loras, **OPTIONS).images[0])


@pytest.mark.parametrize("model", FAMILIES)
def test_merged(models, files, model, tmp_path):
    checkpoint, (a, b) = models.checkpoint(model), files(model, text=True)
    strengths = {a: 1.2, b: -1.0}
    export(checkpoint, tmp_path / "bundle", precision="fp32", loras=strengths)
    with fewstep.load(tmp_path / "bundle", device="cpu") as pipeline:
        assert psnr(picture(pipeline), diffusers_picture(checkpoint, strengths)) >= FLOOR


@pytest.mark.parametrize("model", FAMILIES)
def test_at_run_time(models, files, model):
    checkpoint, paths = models.checkpoint(model), dict(zip("ab", files(model, text=True), strict=True))
    with fewstep.load(with_room(models, model), device="cpu", loras=paths) as pipeline:
        plain = picture(pipeline)
        assert psnr(plain, diffusers_picture(checkpoint, {})) >= FLOOR
        for strengths in [{"a": 1.0}, {"b": 1.0}, {"a": 0.7, "b": -0.5}]:
            expected = diffusers_picture(checkpoint, {paths[name]: scale for name, scale in strengths.items()})
            assert psnr(plain, expected) < 40
            assert psnr(picture(pipeline, **strengths), expected) >= FLOOR


@pytest.mark.parametrize(
    ("model", "backend", "precision", "floor"),
    [("tiny", "xla", "bf16", 35), ("tiny", "onnxruntime", "fp16", 45)],
)
def test_other_back_ends_and_precisions(models, files, model, backend, precision, floor):
    path = files(model, text=True)[0]
    with fewstep.load(with_room(models, model, precision), backend=backend, device="cpu", loras={"a": path}) as pipe:
        assert psnr(picture(pipe, a=0.8), diffusers_picture(models.checkpoint(model), {path: 0.8})) >= floor


@pytest.mark.gpu
def test_swapping_on_a_gpu(models, files):
    paths = dict(zip("ab", files("tiny"), strict=True))
    with fewstep.load(with_room(models, "tiny", "fp16"), backend="xla", device="cuda", loras=paths) as pipeline:
        for name in "aba":
            expected = diffusers_picture(models.checkpoint("tiny"), {paths[name]: 0.8})
            assert psnr(picture(pipeline, **{name: 0.8}), expected) >= 45


@pytest.fixture
def pipeline(models, files):
    a, b = files("tiny", text=True)
    with fewstep.load(with_room(models, "tiny"), device="cpu", loras={"a": a, "b": b}) as pipeline:
        yield pipeline


def test_no_lora_reaches_another_request(pipeline):
    requests = [{"a": 1.0}, {"b": 1.0}, {}, {"a": 0.5}, {"a": 1.0, "b": 1.0}]
    serial = [picture(pipeline, **request) for request in requests]
    assert len({each.tobytes() for each in serial}) == len(requests)
    with ThreadPoolExecutor(4) as pool:
        again = list(pool.map(lambda request: picture(pipeline, **request), requests * 2))
    np.testing.assert_array_equal(again, serial * 2)
    np.testing.assert_array_equal(picture(pipeline, a=0), serial[2])
    assert len({pipeline.batch_key(pipeline.prepare(PROMPT, loras=request)[0]) for request in requests}) == len(
        requests
    )


def test_a_name_can_be_replaced_and_removed(pipeline, files):
    picture(pipeline, a=1)
    pipeline.loras.add("a", files("tiny", text=True)[1])
    np.testing.assert_array_equal(picture(pipeline, a=1), picture(pipeline, b=1))
    pipeline.loras.remove("a")
    with pytest.raises(fewstep.RequestError, match="No LoRA is named 'a'; the loaded ones are b"):
        picture(pipeline, a=1)


@pytest.mark.parametrize(
    ("loras", "message"),
    [
        ("a", "must be each LoRA's strength"),
        ({"a": float("nan")}, "'a': nan.*from -100 to 100"),
        ({"c": 0}, "named 'c'"),
    ],
)
def test_bad_requests(pipeline, loras, message):
    with pytest.raises(fewstep.RequestError, match=message):
        pipeline.prepare(PROMPT, loras=loras)


def test_ranks_add_up(pipeline, files):
    for name in "cd":
        pipeline.loras.add(name, files("tiny")[0])
    with pytest.raises(fewstep.RequestError, match=r"a plus c plus d is 9.*up to 8.*--lora-rank 9"):
        pipeline.prepare(PROMPT, loras=dict.fromkeys("acd", 1))


def test_only_a_lora_that_changes_an_encoder_runs_it_again(pipeline, files):
    pipeline.loras.add("denoiser only", files("tiny")[0])
    runs = Counter()
    with pipeline.executor.hooked(lambda name, inputs, run: runs.update([name]) or run(inputs)):
        for loras in [{}, {"denoiser only": 1}, {"a": 1}, {"a": 1, "denoiser only": 1}, {"a": 0.5}, {"a": 1}]:
            pipeline.generate("a (red:1.5) fox", prompt_syntax="weighted", guidance_scale=1, loras=loras, **OPTIONS)
    assert (runs["clip_l"], runs["clip_g"], runs["t5"]) == (3, 3, 1)


def test_t5_at_run_time_equals_t5_merged(models, tmp_path):
    """One weight is so large that fp16 holds its layer at a fraction, which the layer's branch has to follow."""
    checkpoint = shutil.copytree(models.checkpoint("tiny:flux-dev"), tmp_path / "checkpoint")
    weights = load_file(file := checkpoint / "text_encoder_2" / "model.safetensors")
    weights["encoder.block.1.layer.1.DenseReluDense.wo.weight"][0, 0] = 9000
    weights["encoder.block.1.layer.1.DenseReluDense.wi_1.weight"][0] = 0
    save_file(weights, file)
    random, factors = np.random.default_rng(0), {}
    for name, weight in weights.items():
        if name.endswith((".wo.weight", ".v.weight")):
            key = "lora_te3_" + name.removesuffix(".weight").replace(".", "_")
            factors[f"{key}.lora_down.weight"] = random.standard_normal((2, weight.shape[1]), "f") / 5
            factors[f"{key}.lora_up.weight"] = random.standard_normal((len(weight), 2), "f") / 2
    save_file(factors, path := tmp_path / "t5.safetensors")
    export(checkpoint, tmp_path / "merged", loras={path: 0.8})
    export(checkpoint, tmp_path / "branched", lora_rank=2)
    with (
        fewstep.load(tmp_path / "merged", device="cpu") as merged,
        fewstep.load(tmp_path / "branched", device="cpu", loras={"t5": path}) as branched,
    ):
        assert psnr(picture(branched), picture(merged)) < 40
        assert psnr(picture(branched, t5=0.8), picture(merged)) >= 50


@pytest.mark.parametrize(("model", "made_for"), [("tiny", "tiny:flux-dev"), ("tiny:sd15", "tiny:sdxl")])
def test_a_lora_for_another_family(models, files, model, made_for, tmp_path):
    for path in files(made_for):
        with pytest.raises(CheckpointError, match="made for its family"):
            export(models.checkpoint(model), tmp_path / "bundle", loras={path: 1})
    assert not (tmp_path / "bundle").exists()


def test_a_bundle_without_room_pays_nothing(models, files):
    with fewstep.load(models.bundle("tiny"), device="cpu") as pipeline:
        assert not [name for graph in pipeline.executor.graphs.values() for name in graph.inputs if "lora" in name]
        for use in (lambda: pipeline.loras.add("a", files("tiny")[0]), lambda: picture(pipeline, a=1)):
            with pytest.raises(fewstep.RequestError, match="--lora-rank"):
                use()


@pytest.mark.parametrize("rank", [0, -1, 10**9, 2.0])
def test_bad_rank(models, rank, tmp_path):
    with pytest.raises(fewstep.RequestError, match=f"lora_rank is {rank}"):
        export(models.checkpoint("tiny"), tmp_path / "bundle", lora_rank=rank)


def test_commands_merge_one_and_apply_another(models, files, tmp_path):
    checkpoint, (a, b), bundle, output = models.checkpoint("tiny"), files("tiny"), tmp_path / "b", tmp_path / "out.png"
    fewstep_command("export", checkpoint, bundle, "--precision=fp32", f"--lora={a}:0.5", "--lora-rank=2", "--steps=2")
    fewstep_command("generate", bundle, PROMPT, "--lora", b, "--seed=0", "--size=64", "--device=cpu", "-o", output)
    with Image.open(output) as image:
        assert psnr(image, diffusers_picture(checkpoint, {a: 0.5, b: 1.0})) >= FLOOR
        assert str(b.parent) not in image.info["fewstep"]


def test_the_documented_recipe_for_sdxl(models, files, tmp_path):
    checkpoint, (lcm, style), output = models.checkpoint("tiny:sdxl"), files("tiny:sdxl"), tmp_path / "out.png"
    sampling = ["--sampler", "lcm", "--steps", 4, "--guidance", 1, "--size", 64]
    fewstep_command("export", checkpoint, tmp_path / "b", "--lora", lcm, "--lora", f"{style}:0.8", *sampling)
    calibrate(tmp_path / "b", "fp8", min_psnr=None, pictures=2, device="cpu")
    fewstep_command(
        "generate", tmp_path / "b", PROMPT, "--precision", "fp8", "--seed", 0, "--device", "cpu", "-o", output
    )
    options = {"scheduler": diffusers.LCMScheduler, "num_inference_steps": 4, "guidance_scale": 1}
    expected = diffusers_picture(checkpoint, {lcm: 1, style: 0.8}, **options)
    with Image.open(output) as image:
        assert psnr(image, expected) >= 30
