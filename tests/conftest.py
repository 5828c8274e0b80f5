import gc
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

from fewstep.backends.gpus import find_gpus
from tests.doubles import hub as hub_double
from tests.models import Models

hub = hub_double.hub

# Some tests import onnxruntime before fewstep can turn its telemetry off.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not find_gpus():
            item.add_marker(pytest.mark.skip(reason="no NVIDIA GPU"))


@pytest.fixture(scope="session", autouse=True)
def frozen_imports():
    gc.freeze()  # or each garbage collection walks through torch, JAX and diffusers
    yield
    gc.unfreeze()


@pytest.fixture(scope="session", autouse=True)
def run_folder(tmp_path_factory):
    """A folder for all the processes of one test run. It takes the place of the user's caches."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(root / "caches")
    return root


@pytest.fixture(scope="session")
def models(run_folder):
    """Checkpoints and bundles, each made once a run. They are shared: copy one before changing it."""
    return Models(run_folder / "models")


@pytest.fixture
def bundle_copy(models, tmp_path):
    """A tiny fp32 bundle that the test may change."""
    return shutil.copytree(models.bundle("tiny"), tmp_path / "bundle")
