"""A race's results, as JSON and as Markdown tables."""

import platform
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from PIL import Image

import fewstep
from benchmarks.harness.race import Race, Row
from benchmarks.harness.workloads import Workload
from fewstep.metrics import psnr

PACKAGES = ("torch", "diffusers", "jax", "onnxruntime", "onnxruntime-gpu", "tensorrt", "tensorrt-rtx")
REFERENCE = "diffusers eager"


class Score(msgspec.Struct):
    """A row beside the others of its workload."""

    row: Row
    speedup: float | None  # against the race's peer
    rival: str | None  # the fastest contestant whose pictures are as good
    rival_speedup: float | None
    psnr: float | None  # against the reference's picture


def write_report(
    race: Race,
    hardware: str,
    workloads: Sequence[Workload],
    peer: str,
    out: Path,
    note: str,
    trials: Sequence[Any] = (),
) -> str:
    """Write `results.json` and `results.md`, and return the latter. `trials` are those of the xla back end."""
    scores = {workload: list(_scores(race, workload, peer)) for workload in workloads}
    parts = [_kernels(trials)] if trials else []
    parts += [_table(f"{workload.name}; {hardware}", workload, peer, each) for workload, each in scores.items() if each]
    parts += [note] * any(row.rivals for row in race.rows)
    parts += [f"Failed: {name}: {outcome.error}" for name, outcome in race.outcomes.items() if outcome.error]
    versions = {"python": platform.python_version(), "fewstep": fewstep.__version__}
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    flat = [score for each in scores.values() for score in each]
    about = {"hardware": hardware, "versions": versions, "peer": peer}
    report = about | {"scores": flat, "trials": trials, "stages": race.outcomes}
    out.mkdir(parents=True, exist_ok=True)
    (out / "results.json").write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
    (out / "results.md").write_text(text := "\n\n".join(parts) + "\n")
    return text


def _scores(race: Race, workload: Workload, peer: str) -> Iterator[Score]:
    rows = sorted((row for row in race.rows if row.workload == workload.name), key=lambda row: -row.timing.seconds)
    seconds = {row.contestant: row.timing.seconds for row in rows}
    for row in rows:
        rival = min(seconds.keys() & set(row.rivals), key=seconds.__getitem__, default=None)
        speedup, rival_speedup = (
            seconds[name] / row.timing.seconds if name in seconds else None for name in (peer, rival)
        )
        yield Score(row, speedup, rival, rival_speedup, _likeness(workload, row.contestant, race.rules.pictures))


def _likeness(workload: Workload, contestant: str, pictures: Path) -> float | None:
    # diffusers draws a stochastic sampler's noise in the model's precision, so its pictures are other ones.
    if contestant == REFERENCE or workload.sampler == "lcm" or not workload.picture_path(pictures, REFERENCE).exists():
        return None
    return psnr(*(np.asarray(Image.open(workload.picture_path(pictures, name))) for name in (contestant, REFERENCE)))


def _table(title: str, workload: Workload, peer: str, scores: Sequence[Score]) -> str:
    def cells(score: Score) -> dict[str, str]:
        row, timing = score.row, score.row.timing
        return {
            title: row.contestant,
            "Seconds (range)": f"{timing.seconds:.3f} ({timing.fastest:.3f} to {timing.slowest:.3f})",
            "Frames a second": _number(workload.frames / timing.seconds),
            "Denoising": _number(timing.stages.get("denoise"), ".3f"),
            "CPU seconds": _number(row.cpu_seconds, ".2f"),
            f"Against {peer}": _number(score.speedup, ".2f", "x"),
            "At equal quality": _number(score.rival_speedup, ".2f", f"x {score.rival}"),
            f"dB from {REFERENCE}": _number(score.psnr),
            "Host GB": _number((row.memory.host_bytes or 0) / 1e9),
            "GPU GB": _number((row.memory.device_bytes or 0) / 1e9),
        }

    return _markdown(list(map(cells, scores)))


def _kernels(trials: Sequence[Any]) -> str:
    rows = []
    for trial in sorted(trials, key=lambda trial: trial.subject):
        for at, name in enumerate([*trial.seconds, *trial.rejected]):
            verdict = (
                "chosen" if name == trial.winner else " ".join(trial.rejected.get(name, "").replace("|", "").split())
            )
            milliseconds = _number(1000 * trial.seconds.get(name, 0), ".3f")
            rows.append({"Trial": "" if at else trial.subject, "Kernel": name, "ms": milliseconds, "Verdict": verdict})
    return _markdown(rows)


def _markdown(rows: Sequence[dict[str, str]]) -> str:
    """Columns that are empty in every row are left out."""
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    lines = [columns, ["---"] * len(columns), *([row[name] for name in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _number(value: float | None, form: str = ".1f", unit: str = "") -> str:
    return f"{value:{form}}{unit}" if value else ""
