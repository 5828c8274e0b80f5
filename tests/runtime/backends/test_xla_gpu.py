"""The form that graphs take for a GPU, and the trials that choose its kernels.

Without a GPU that form runs on the CPU, with JAX's own attention as a test double for cuDNN's.
"""

import functools
import shutil
import time
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
import pytest
import torch
from jax._src.cudnn import fused_attention_stablehlo
from torch.nn import functional

import fewstep
from fewstep.backends import gpus, open_backend
from fewstep.backends.graphs.model import OnnxModel
from fewstep.backends.xla import XlaBackend, choices, fused, gpu_attention, hopper_attention
from fewstep.backends.xla.choices import Choice, Chooser, Trial
from fewstep.backends.xla.gpu_attention import MANY_KEYS, whole_tiles
from fewstep.bundle import Bundle
from fewstep.errors import BackendError
from fewstep.io.caches import cache_path
from fewstep.metrics import psnr
from fewstep.stages.executor import Executor
from fewstep_calibration.quantize import calibrate
from tests.variants import QUICK, calibrated, picture

on_both = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture
def cudnn_double(monkeypatch):
    """Return the count of keys in each call."""
    counts, attend = [], jax.nn.dot_product_attention

    def double(query, key, value, *, implementation=None, **options):
        assert query.dtype in (jnp.float16, jnp.bfloat16)
        counts.append(key.shape[1])
        outputs = attend(*(x.astype(np.float32) for x in (query, key, value)), **options)
        if options.get("return_residual"):
            return outputs[0].astype(query.dtype), outputs[1].swapaxes(1, 2)
        return outputs.astype(query.dtype)

    monkeypatch.setattr(jax.nn, "dot_product_attention", double)
    monkeypatch.setattr(fused_attention_stablehlo, "dot_product_attention", double)
    return counts


@pytest.fixture
def trials(monkeypatch, tmp_path):
    """Start with no trial on record, and return a function that reads those held since."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = cache_path(choices.CACHE_FOLDER)
    return lambda: [msgspec.json.decode(path.read_bytes(), type=Trial) for path in folder.glob("*.json")]


def as_for_a_gpu(root, precision, device="cpu"):
    bundle = Bundle(root)
    executor = Executor(XlaBackend(bundle.files(precision), "cuda", jax.devices(device)[0]), bundle.graphs(precision))
    with fewstep.Pipeline(bundle, executor, precision) as pipeline:
        return pipeline.generate("a fox", seed=0, **QUICK).images[0]


@on_both
@pytest.mark.parametrize("kernel", [gpu_attention.plain, gpu_attention.masked, gpu_attention.filled])
@pytest.mark.parametrize("padded", [False, True])
def test_spare_keys_change_no_attention(request, device, kernel, padded):
    if device == "cpu":
        request.getfixturevalue("cudnn_double")
    random, keys = np.random.default_rng(0), MANY_KEYS + 1
    query, key, value = (random.standard_normal((1, 5, tokens, 64)) for tokens in (32, keys, keys))
    # By head: even attention, where fillers take most; every score far below 0, and far above; one key that takes all.
    query[:, 0] = 0
    query[:, 1], key[:, 1] = query[:, 1] + 2, key[:, 1] - 4
    query[:, 2], key[:, 2] = query[:, 2] + 2, key[:, 2] + 4
    query[:, 3], key[:, 3, 0] = query[:, 3] + 1, 3
    inputs = [x.astype(np.float16) for x in (query, key, value + 2)]
    expected = functional.scaled_dot_product_attention(*(torch.tensor(x).double() for x in inputs))
    given = [jax.device_put(x.swapaxes(1, 2), jax.devices(device)[0]) for x in inputs]
    every_cast = {"xla_allow_excess_precision": False}
    attend = jax.jit(functools.partial(kernel, keys=keys, scale=1 / 8), compiler_options=every_cast)
    mixed = attend(*map(whole_tiles, given) if padded else given)
    np.testing.assert_allclose(mixed[:, :32].swapaxes(1, 2), expected, atol=6e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "head_size", "parts", "spare"),
    [
        (jnp.float16, 64, [1024, 333], 0),
        (jnp.float16, 64, [1024, 93], 0),
        (jnp.float16, 64, [1152], 127),
        (jnp.bfloat16, 64, [1030], 0),
        (jnp.float16, 128, [1280, 512], 0),
        (jnp.bfloat16, 128, [1101], 0),
    ],
)
def test_hoppers_kernel_is_torchs_attention(dtype, head_size, parts, spare):
    """It has more tasks than a GPU has multiprocessors, and scores that rise and fall far along the keys."""
    if not gpu_attention.hopper_takes(head_size):
        pytest.skip("not a Hopper GPU")
    random, tokens, keys = np.random.default_rng(0), sum(parts), sum(parts) - spare
    query, key, value = random.standard_normal((3, 2, tokens, 12, head_size))
    query[:, :, :2] += 2
    key[:, :, 0] += np.linspace(-4, 4, tokens)[:, None]
    key[:, :, 1] -= np.linspace(-4, 4, tokens)[:, None]
    query, key, value = (x.astype(dtype) for x in (query, key, value))
    wide = (torch.tensor(x.astype(np.float64)).transpose(1, 2) for x in (query, key[:, :keys], value[:, :keys]))
    expected = functional.scaled_dot_product_attention(*wide).transpose(1, 2)
    apart = (np.split(x, np.cumsum(parts[:-1], dtype=int), 1) for x in (query, key, value))
    mixed = hopper_attention.attention(*apart, key_count=keys, scale=head_size**-0.5)
    np.testing.assert_allclose(np.concatenate(mixed, 1).astype(float), expected, atol=4 * float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize("head_size", hopper_attention.BY_HEAD_SIZE)
def test_hoppers_kernel_traces_with_this_jax(monkeypatch, head_size):
    """A trial would reject it without a word if Pallas changed."""
    monkeypatch.setattr(jax.extend.backend, "get_default_device", lambda: SimpleNamespace(core_count=132))
    parts = [jax.ShapeDtypeStruct((2, tokens, 3, head_size), jnp.float16) for tokens in (256, 333)]
    attend = functools.partial(hopper_attention.attention.__wrapped__, key_count=589, scale=1.0)
    assert jax.eval_shape(attend, parts, parts, parts) == parts


def test_jax_gives_cudnns_log_total_in_fp32(monkeypatch):
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(fused_attention_stablehlo, "check_is_flash_attention", lambda *_, **__: None)
    query, key = (jax.ShapeDtypeStruct((2, tokens, 3, 64), jnp.bfloat16) for tokens in (32, 128))
    mixed, log_total = jax.eval_shape(
        functools.partial(gpu_attention._cudnn_with_log_total, scale=1.0), query, key, key
    )
    assert (mixed.shape, log_total.shape, log_total.dtype) == (query.shape, (2, 32, 3), jnp.float32)


def test_a_gpu_without_cudnns_attention_takes_only_fp32(models, monkeypatch):
    monkeypatch.setattr(gpus, "find_gpus", lambda: (gpus.Gpu("Tesla T4", 75, 16 * 10**9),))
    cpus = jax.devices("cpu")
    monkeypatch.setattr(jax, "devices", lambda _: cpus)
    open_backend("xla", "cuda", Bundle(models.bundle("tiny")).files()).close()
    with pytest.raises(BackendError, match=r"only fp32 on the Tesla T4 \(sm75\).*sm80"):
        open_backend("xla", "cuda", Bundle(models.bundle("tiny", "fp16")).files())


def kernel_double(seconds, gain=1.0):
    def run(x):
        time.sleep(seconds)
        return x * np.float32(gain)

    return lambda x: jax.pure_callback(run, x, x)


def refusing_double(x):
    raise NotImplementedError("not on this GPU")


def test_the_fastest_candidate_that_agrees_wins_and_is_remembered(trials):
    doubles = {
        "proven": kernel_double(0.02),
        "wrong": kernel_double(0, 1.1),
        "not finite": kernel_double(0, np.nan),
        "refusing": refusing_double,
        "fast": kernel_double(0, 1.001),
        "slow": kernel_double(0.02),
    }

    def run(x):
        choose = functools.partial(Chooser(jax.devices("cpu")[0], {}), Choice("test", doubles, 0.01))
        return jax.jit(choose)(x)

    np.testing.assert_allclose(run(jnp.ones(8)), 1.001)
    (trial,) = trials()
    assert (trial.winner, list(trial.seconds)) == ("fast", ["proven", "fast", "slow"])
    assert list(trial.rejected) == ["wrong", "not finite", "refusing"]
    assert "not on this GPU" in trial.rejected["refusing"]

    doubles["proven"] = refusing_double  # another trial would fail
    np.testing.assert_allclose(run(jnp.ones(8)), 1.001)
    with pytest.raises(NotImplementedError):
        run(jnp.ones(9))
    for path in cache_path(choices.CACHE_FOLDER).iterdir():
        path.write_text("{")
    with pytest.raises(NotImplementedError):
        run(jnp.ones(8))


def test_rounding_in_wide_projections_does_not_reject_an_attention(trials):
    def attend(dtype, x, weight):
        query, key, value = (x @ weight.T).astype(dtype).astype(np.float32).reshape(-1, 3, 1, 64).swapaxes(0, 1)
        return jax.nn.dot_product_attention(query, key, value)

    candidates = {str(dtype): functools.partial(attend, dtype) for dtype in (jnp.float32, jnp.bfloat16)}
    choice = Choice("test", candidates, fused.PRODUCT_TOLERANCE)
    Chooser(jax.devices("cpu")[0], {"xla_allow_excess_precision": False})(choice, *[jnp.ones((192, 1536))] * 2)
    assert [trial.rejected for trial in trials()] == [{}]


@pytest.fixture
def hopper_double(monkeypatch):
    def attention(queries, keys, values, *, key_count, scale):
        joined = (jnp.concatenate(parts, 1) for parts in (queries, keys, values))
        mixed = gpu_attention.plain(*joined, keys=key_count, scale=scale)
        return jnp.split(mixed, np.cumsum([part.shape[1] for part in queries[:-1]], dtype=int), 1)

    monkeypatch.setattr(hopper_attention, "attention", attention)
    for module in (fused, gpu_attention):
        monkeypatch.setattr(module, "hopper_takes", lambda _: True)
    monkeypatch.setattr(fused, "KEY_TILE", 1)


def last_is_fastest(runs):
    return {name: 0.5**at for at, name in enumerate(runs)}


def test_tokens_that_stay_apart_give_the_picture(models, trials, monkeypatch, cudnn_double, hopper_double):
    monkeypatch.setattr(choices, "time_in_turns", last_is_fastest)
    monkeypatch.setattr(fused, "MANY_KEYS", 100)
    root = calibrated(models, "fp16", "tiny:sd3-medium")
    assert psnr(as_for_a_gpu(root, "fp16"), picture(root)) > 50
    assert {trial.winner for trial in trials()} == {"in place", "Hopper", "Hopper, apart"}


@on_both
@pytest.mark.parametrize("precision", ["fp16", "fp8"])
def test_every_candidate_agrees_and_gives_the_picture(request, models, trials, monkeypatch, device, precision):
    if device == "cpu":
        request.getfixturevalue("cudnn_double")
    monkeypatch.setattr(choices, "time_in_turns", last_is_fastest)
    for module in (fused, gpu_attention):
        monkeypatch.setattr(module, "MANY_KEYS", 100)
    root = calibrated(models, "fp16", "tiny:sd3-medium")
    assert psnr(as_for_a_gpu(root, precision, device), picture(root)) > {"fp16": 50, "fp8": 33}[precision]
    winners = {"in place", "cudnn, filler keys", *["GELU and rounding in the product"] * (precision == "fp8")}
    if device == "cpu":  # a GPU's library may refuse a candidate, but none may be wrong
        assert {trial.winner for trial in trials()} == winners
    assert not [why for trial in trials() for why in trial.rejected.values() if "its result" in why]


def test_fp8_attention_goes_to_cudnn(models, tmp_path, cudnn_double):
    root = shutil.copytree(calibrated(models, "fp16"), tmp_path / "bundle")
    calibrate(root, "fp8", pictures=2, settings=QUICK, min_psnr=None, device="cpu", attention=True)
    bundle = Bundle(root)
    denoiser = OnnxModel.of(bundle.graphs("fp8")["denoiser"], bundle.path)
    products = {node.output[0] for node in denoiser.nodes("MatMul")}
    assert {node.input[0] in products for node in denoiser.nodes("Softmax")} == {True}  # the scale comes before
    assert psnr(as_for_a_gpu(root, "fp8"), picture(root)) > 33
    assert max(cudnn_double) > 77
