"""The stages of a race that prepare a model, and those that wrap others. Each imports only what it needs."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from msgspec.structs import replace

from benchmarks.harness.race import Track
from benchmarks.harness.workloads import Workload
from benchmarks.subjects.shortcuts import PLANS
from fewstep.backends.gpus import find_gpus
from fewstep.bundle import Bundle
from fewstep.bundle.cleanup import derived_folders
from fewstep.manifest import Manifest
from fewstep.manifest.engines import SizeRange
from fewstep_cli.main import main

PROMPTS = ["a red fox in deep snow", "a harbour at night"]
# Every layer of the denoiser, with fixed scales. T5 stays as it is.
RECIPE: dict[str, Any] = {"min_psnr": None, "activations": "static", "keep_t5": True}


def command(_: Track, *arguments: object) -> None:
    """Run a Python module."""
    subprocess.run([sys.executable, "-m", *map(str, arguments)], check=True)


def fewstep_command(_: Track, *arguments: object) -> None:
    main(list(map(str, arguments)), standalone_mode=False)


def on_xla(track: Track, gigabytes: int, stage: Callable[..., None], *arguments: object) -> None:
    """Run a stage that shares the GPU with others.

    It gets a fixed share of the memory, since XLA's pool would double its way into the others'. Its trials of kernels
    have the GPU to themselves, or the others' load would pick the winners.
    """
    for gpu in find_gpus()[:1]:
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true"
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{gigabytes * 1e9 / gpu.memory:.3f}"
    from fewstep.backends.xla import choices

    with mock.patch.object(choices, "time_in_turns", track.alone()(choices.time_in_turns)):
        stage(track, *arguments)


def make(_: Track, model: str, checkpoint: Path, tiny: bool, taesd: bool) -> None:
    import diffusers

    from benchmarks.models.random_weights import write_random_model

    checkpoint.mkdir()
    write_random_model(model, checkpoint, tiny=tiny)
    if taesd:
        shutil.rmtree(checkpoint / "vae")
        diffusers.AutoencoderTiny().half().save_pretrained(checkpoint / "vae")
        index = checkpoint / "model_index.json"
        index.write_text(json.dumps(json.loads(index.read_text()) | {"vae": ["diffusers", "AutoencoderTiny"]}))


def quantize(_: Track, bundle: Path, precision: str, workload: Workload, loading: dict[str, Any]) -> None:
    """Random weights have no quality to search for, so one short, small picture does."""
    from fewstep_calibration.quantize import calibrate

    settings: Any = workload._replace(side=min(workload.side, 256), steps=2).settings
    calibrate(bundle, precision, pictures=1, settings=settings, **RECIPE, **loading)


def fit_plans(track: Track, model: str, stand_in: Path, workload: Workload) -> None:
    """With random weights only a plan's cost means anything, so a tiny model's will do, and nothing is searched."""
    from fewstep_calibration.tune import tune
    from fewstep_export.export import export

    make(track, model, checkpoint := stand_in.with_suffix(".checkpoint"), tiny=True, taesd=False)
    export(checkpoint, stand_in)
    settings: Any = {name: value for name, value in workload.settings.items() if name not in ("width", "height")}
    options: Any = {"sizes": [(64, 64)], "pictures": 2, "quick": True, "settings": settings, "device": "cpu"}
    for name, speedup in PLANS.items():
        tune(stand_in, PROMPTS, name=name, speedup=speedup, **options)


def copy_plans(stand_in: Path, bundle: Path, side: int) -> None:
    """Give a bundle the plans from `fit_plans`, for pictures of this side."""
    source, target, size = Bundle(stand_in), Bundle(bundle), (side, side)
    plans = {
        name: replace(
            plan,
            covers=replace(plan.covers, sizes=(SizeRange(size, size),)),
            denoiser_digest=target.manifest.graphs["denoiser"].digest,
        )
        for name, plan in source.manifest.plans.items()
    }

    def with_plans(manifest: Manifest) -> Manifest:
        for folder in derived_folders(stand_in, source.manifest):  # here, or a writer would clear them away
            shutil.copytree(folder, bundle / folder.relative_to(stand_in))
        return replace(manifest, plans=plans)

    target.update(with_plans)


def time_diffusers(track: Track, *arguments: Any) -> None:
    from benchmarks.subjects import peers

    peers.time_diffusers(track, *arguments)
