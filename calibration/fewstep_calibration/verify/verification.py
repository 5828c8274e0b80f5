"""From a bundle to a verdict and a report."""

import dataclasses
import gc
import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

import msgspec
import numpy as np
from numpy.typing import NDArray

from fewstep import BackendError, BundleError, FewstepError, RequestError, Settings, checks
from fewstep.backends import open_backend, resolve_device
from fewstep.backends.base import Backend
from fewstep.bundle import Bundle
from fewstep.errors import IgnoredSettingWarning
from fewstep.io.files import user_path
from fewstep.io.progress import progress_bar
from fewstep.io.storage import replacing, require_writable
from fewstep.lora.registry import checked_locations
from fewstep.manifest.model import Defaults
from fewstep.metrics import MAX_PSNR
from fewstep.request.keywords import Options
from fewstep.request.settings import MAX_PICTURES
from fewstep.stages.executor import Executor
from fewstep_calibration.quality import compare
from fewstep_calibration.quantize.report import read_layers
from fewstep_calibration.runner import Pictures, Runner, pictures_of, prompts_for, require_only
from fewstep_calibration.steering import split_steering
from fewstep_calibration.verify import report
from fewstep_calibration.verify.report import MAX_NETWORK_ERROR, Check, Shown, Verification
from fewstep_calibration.verify.subjects import FLOAT_PSNR, Subject, adapters_in, find_subjects
from fewstep_calibration.verify.tracing import Following, Recording, Trace
from fewstep_export.checkpoint import Checkpoint

SEED = 3_000_000
_ON_THE_CPU = (
    "No back end here runs ONNX graphs on the GPU, so they run on the CPU, which can take hours at full size. "
    "To shorten that, install the `cuda` or `xla` extra, or lower --pictures or --steps."
)


class _Baseline(NamedTuple):
    """The exported graphs' results."""

    settings: list[Settings]
    pictures: Pictures
    trace: Trace  # of the first picture
    latents: NDArray[np.float32]  # and its final latents


def verify(
    bundle: str | os.PathLike[str],
    prompts: Sequence[str] | None = None,
    *,
    reference: str | os.PathLike[str] | None = None,
    output: str | os.PathLike[str] | None = None,
    min_psnr: float | None = None,
    pictures: int = 8,
    settings: Options | None = None,
    precision: str | None = None,
    plan: str | None = None,
    loras: Mapping[str, str | os.PathLike[str]] | None = None,
    backend: str = "auto",
    device: str | None = None,
    low_memory: bool = False,
    trust: str | None = None,
    progress: bool = False,
) -> Verification:
    """Compare a bundle's variants, engines and plans with its exported graphs, and all of them with `reference`.

    `precision` and `plan` narrow that to one. Both sides apply `loras`, at their strengths in `settings` or else at 1.
    `output` is where to write the HTML report.
    """
    if min_psnr is not None:
        checks.number("min_psnr", min_psnr, 0, MAX_PSNR)
    checks.integer("pictures", pictures, 1, MAX_PICTURES)
    opened, loras = Bundle(bundle, trust), checked_locations(loras)
    opened.require_graphs()
    manifest, path = opened.manifest, None if output is None else _writable(user_path(output))
    settings = settings or {}
    (asked,) = pictures_of(manifest, [""], 1, adapters_in(settings) | {"plan": plan} if plan else settings, SEED)
    strengths = dict.fromkeys(loras, 1.0) | asked.loras
    settings = settings | {"loras": strengths or None}
    if reference is not None:
        require_only(Defaults.__struct_fields__, settings, "the reference is not given")
    prompts = list(prompts) if prompts and len(set(prompts)) == 1 else prompts_for(manifest, prompts).held_out
    device = resolve_device(device, precision or manifest.precision)
    runner = Runner(opened, backend, device, low_memory, progress, loras)
    digests = _lora_digests(runner, strengths) if strengths else {}
    subjects, skipped = find_subjects(opened, settings, digests, precision, plan, backend, device)
    if not subjects and reference is None:
        raise RequestError(
            f"There is nothing to compare with the {manifest.precision} graphs of {opened.root}. "
            + "".join(f"Not verified: {name}, as {reason}. " for name, reason in skipped.items())
            + "Give `--reference MODEL`, or first run `fewstep calibrate`, `build` or `tune`."
        )
    if reference is None and all(subject.plan for subject in subjects):
        _warn_of_uncovered(settings, subjects)

    baselines: dict[bytes, _Baseline] = {}

    def baseline_for(options: Options) -> _Baseline:
        wanted = pictures_of(manifest, prompts, pictures, options, SEED, held_out=True)
        if (key := msgspec.json.encode(wanted)) not in baselines:
            baselines[key] = _baseline(runner, wanted)
        return baselines[key]

    results: list[tuple[Check, Shown]] = []
    if reference is not None:
        checkpoint = Checkpoint(os.fspath(reference), prefer_fp16=False)  # finds a wrong name before the long part
        main = baseline_for(settings)
        floor = FLOAT_PSNR if min_psnr is None else min_psnr
        results.append(_against_diffusers(runner, checkpoint, main, floor))
        gc.collect()  # its hooks hold the reference's weights in a cycle
    for subject in subjects:
        baseline, floor = baseline_for(subject.settings), subject.min_psnr if min_psnr is None else min_psnr
        results.append(_against_baseline(runner, subject, baseline, floor))
        if reference is not None and baseline is main and (made := results[-1][1].pictures):
            shown = Shown(main.settings, made, results[0][1].references)
            results.append(_judged(subject.name, "diffusers", shown, {}, min(floor, results[0][0].min_psnr)))

    passed = not any(check.faults for check, _ in results)
    found = Verification(passed, runner.device, [check for check, _ in results], skipped, str(path) if path else None)
    if path:
        used = dict.fromkeys(subject.precision for subject in subjects if subject.precision in manifest.variants)
        layers = {}
        for name in used:
            with suppress(BundleError):  # a damaged variant has its verdict already
                layers[name] = read_layers(opened, manifest.variants[name])
        with replacing(path) as temporary:
            text = report.page(opened.root.name, found, [shown for _, shown in results], layers)
            temporary.write_text(text, encoding="utf-8", errors="replace")
    return found


def _warn_of_uncovered(settings: Options, subjects: Sequence[Subject]) -> None:
    """A plan is verified only at settings that it covers."""
    asked, *used = cast(list[dict[str, Any]], [split_steering(settings)[0], *(each.settings for each in subjects)])
    for name, value in asked.items():
        if value is not None and not any(np.array_equal(each.get(name, ()), value) for each in used):
            message = f"{name} has no effect: only plans are verified, and they do not cover that value."
            warnings.warn(IgnoredSettingWarning(message, param=name), stacklevel=3)


def _writable(path: Path) -> Path:
    if path.exists() and not _is_report(path):
        raise RequestError(f"{path} exists and is not a report of `fewstep verify`. Name another file.")
    require_writable(path.parent)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return f"<title>{report.TITLE}</title>".encode() in stream.read(1024)


def _graph_backend(runner: Runner, precision: str) -> Backend:
    """Open a back end that runs the ONNX graphs themselves: on the device if one is installed, or else on the CPU."""
    if runner.backend not in ("auto", "tensorrt"):
        return open_backend(runner.backend, runner.device, runner.bundle.files(precision))
    for name in ("xla", "onnxruntime") if runner.device != "cpu" else ():
        with suppress(BackendError):
            return open_backend(name, runner.device, runner.bundle.files(precision))
    return open_backend("auto", "cpu", runner.bundle.files(precision))


def _lora_digests(runner: Runner, strengths: Mapping[str, float]) -> dict[str, str]:
    """Read and check the LoRAs before the long part. Plans know them by these digests."""
    precision = runner.bundle.manifest.precision
    with closing(Executor(_graph_backend(runner, precision), runner.bundle.graphs())) as executor:
        loras = runner.pipeline_on(executor, precision).loras
        loras.check(strengths)
        return {name: loras.digest(name) for name in loras}


def _baseline(runner: Runner, settings: list[Settings]) -> _Baseline:
    bundle, precision = runner.bundle, runner.bundle.manifest.precision
    with closing(
        Executor(_graph_backend(runner, precision), bundle.graphs(), low_memory=runner.low_memory)
    ) as executor:
        if runner.progress and executor.backend.device == "cpu" and runner.device != "cpu":
            print(_ON_THE_CPU, file=sys.stderr)
        pipeline = runner.pipeline_on(executor, precision)
        controlnets = [name for name, wiring in bundle.manifest.wiring.items() if wiring.role == "controlnet"]
        with executor.hooked(recording := Recording(executor.backend, once=controlnets)):
            latents = pipeline.render(settings[:1]).latents
        pictures = runner.render(pipeline, settings, precision)
    return _Baseline(settings, pictures, recording.trace, latents)


def _against_baseline(runner: Runner, subject: Subject, baseline: _Baseline, floor: float) -> tuple[Check, Shown]:
    bundle, precision, settings = runner.bundle, subject.precision, baseline.settings
    made: Pictures = []
    errors: dict[str, float] = {}
    faults = []
    try:
        if subject.engines:
            backend = open_backend("tensorrt", runner.device, bundle.files(precision))
        else:
            backend = _graph_backend(runner, precision)
        with closing(Executor(backend, bundle.graphs(precision), low_memory=runner.low_memory)) as executor:
            pipeline = runner.pipeline_on(executor, precision)
            pipeline.batch_size(settings[0])  # refuses a size that has no engine
            if subject.plan is None:
                # A variant's conditioning graphs hold the smoothing of the networks that they feed.
                replaced = variant.graphs if (variant := bundle.manifest.variants.get(precision)) else {}
                smoothed = [name for name in replaced if bundle.manifest.wiring[name].role == "conditioning"]
                following = Following(backend, baseline.trace, own=smoothed)
                errors = following.errors
                with executor.hooked(following):
                    runner.pipeline_on(executor, precision).render(settings[:1])  # with a prompt cache of its own
            planned = [dataclasses.replace(picture, plan=subject.plan) for picture in settings]
            made = runner.render(pipeline, planned, subject.name)
    except FewstepError as error:  # the other subjects still get their verdicts
        faults.append(str(error))
    return _judged(
        subject.name, bundle.manifest.precision, Shown(settings, made, baseline.pictures), errors, floor, faults
    )


def _against_diffusers(
    runner: Runner, checkpoint: Checkpoint, baseline: _Baseline, floor: float
) -> tuple[Check, Shown]:
    from fewstep_calibration.verify.reference import Reference  # which needs PyTorch

    reference = Reference(checkpoint, runner.bundle.manifest)
    with progress_bar("diffusers", len(baseline.settings), show=runner.progress, unit="picture") as bar:
        shown = Shown(baseline.settings, baseline.pictures, reference.render(baseline.settings, bar.update))
    errors = reference.errors(baseline.trace, baseline.latents)
    return _judged(runner.bundle.manifest.precision, "diffusers", shown, errors, floor)


def _judged(
    subject: str, against: str, shown: Shown, errors: dict[str, float], floor: float, faults: Sequence[str] = ()
) -> tuple[Check, Shown]:
    quality = compare(shown.pictures, shown.references) if shown.pictures else None
    wrong = {name: error for name, error in errors.items() if error > MAX_NETWORK_ERROR}
    faults = [*faults, *(f"its {name} is off by {error:.0%}." for name, error in wrong.items())]
    if quality and quality.psnr < floor:
        faults.append(f"its mean PSNR is {quality.psnr:.1f} dB, and it needs {floor:.1f}.")
    size = shown.settings[0].width, shown.settings[0].height
    return Check(subject, against, size, floor, quality, errors, faults), shown
