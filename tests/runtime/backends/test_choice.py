"""Choosing a back end, with a test double for the list of GPUs."""

import sys

import pytest

import fewstep
from fewstep.backends import gpus


@pytest.fixture
def a100_without_libraries(monkeypatch):
    monkeypatch.setattr(gpus, "find_gpus", lambda: (gpus.Gpu("A100", 80, 80 << 30),))
    for module in ("tensorrt", "xla", "onnxruntime_cuda"):
        monkeypatch.setitem(sys.modules, f"fewstep.backends.{module}", None)


def test_a_gpu_without_its_libraries_is_an_error_not_a_cpu_run(models, a100_without_libraries):
    with pytest.raises(fewstep.BackendError, match=r"`tensorrt`.*jax\[cuda13\].*`cuda` extra.*device cpu"):
        fewstep.load(models.bundle("tiny"))
    with fewstep.load(models.bundle("tiny"), device="cpu", low_memory=True) as pipeline:
        assert pipeline.networks.backend.device == "cpu"


def test_fp8_is_refused_on_an_older_gpu(a100_without_libraries):
    with pytest.raises(fewstep.BackendError, match="fp8 needs sm89 or newer, and the A100 is sm80"):
        fewstep.backends.resolve_device(None, "fp8")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "tensorrt", "device": "cpu"}, "needs an NVIDIA GPU"),
        ({"backend": "onnxruntime", "device": "cpu"}, "no bf16 arithmetic"),
        ({"backend": "torch"}, "one of auto, tensorrt"),
        ({"device": "gpu"}, "cpu, cuda or cuda:N"),
        ({"device": "cuda:99"}, "GPUs are visible"),
    ],
)
def test_what_is_named_never_falls_back(models, options, message):
    with pytest.raises(fewstep.BackendError, match=message):
        fewstep.load(models.bundle("tiny", "bf16"), **options)


def test_auto_passes_over_a_back_end_that_cannot_run_the_bundle(models):
    with fewstep.load(models.bundle("tiny", "bf16"), device="cpu", low_memory=True) as pipeline:
        assert pipeline.networks.backend.name == "xla"
