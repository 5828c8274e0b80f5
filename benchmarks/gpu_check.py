"""`make gpu-check`: run the GPU tests, then time random-weight models beside diffusers. Needs no network."""

import importlib.util
import os
import sys
import tempfile
from collections.abc import Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import click
import msgspec

ROOT = Path(__file__).resolve().parents[1]
# So that it runs from a checkout that is not installed, here and in each stage's process.
SOURCES = [str(ROOT / name) for name in (".", "runtime", "export", "calibration", "cli")]
sys.path[:0] = SOURCES

from benchmarks.harness.race import Race, Rules  # noqa: E402
from benchmarks.harness.report import write_report  # noqa: E402
from benchmarks.harness.workloads import LARGE_MODELS, Workload  # noqa: E402
from benchmarks.subjects import ours, shortcuts, stages  # noqa: E402
from benchmarks.subjects.ours import Case  # noqa: E402
from fewstep.backends.gpus import FP8_CAPABILITY, find_gpus  # noqa: E402
from fewstep.io.caches import cache_path  # noqa: E402

PYTEST = "pytest", "-v", "-m", "gpu"
# These read how much of the GPU is free, so nothing runs beside them.
CUDA_TESTS = "tests/runtime/backends/test_cuda.py"
# The GPU memory of each XLA stage. With the peers' 37 GB, those that run together fit an H100.
GIGABYTES = {"sd3-medium": 23, "lcm-sdxl": 14, "lcm-sd15": 6, "calibrate": 14, "flux2-klein": 26, "z-image-turbo": 32}
PARTS = ("tests", "sd3-medium", "lcm-sdxl", "real-time", "fp8", "int8", "server")
# A rehearsal would spend most of its time importing these.
PRELOADED = (
    "benchmarks.models.random_weights",
    "benchmarks.subjects.peers",
    "diffusers.pipelines.stable_diffusion_3.pipeline_stable_diffusion_3",
    "fewstep.backends.onnxruntime",
    "fewstep.backends.xla",
    "fewstep_export.export",
)


class Check:
    """The stages, as lanes that run side by side. A stage is skipped if one that it needs has failed."""

    def __init__(self, race: Race, folder: Path, parts: Collection[str], rehearsal: bool) -> None:
        self.race, self.folder, self.parts, self.rehearsal = race, folder, parts, rehearsal
        side, steps = (64, 4) if rehearsal else (1024, shortcuts.MEASURED_STEPS)
        self.euler = Workload(f"SD3-medium, {steps} Euler steps", side, steps, 7.0)
        self.lcm = Workload("SD3-medium, 4 LCM steps", side, 4, 1.0, "lcm")
        self.sdxl = Workload("LCM-SDXL, 4 steps", side, 4, 8.0, "lcm")
        frame_side, frames = (64, 2) if rehearsal else (512, 20)
        self.real_time = [
            Workload(f"SD 1.5 with TAESD, {frames} frames, {name}", frame_side, count, 8.0, "lcm", frames=frames)
            for name, count in [("1 LCM step", 1), ("4 LCM steps", 4)]
        ]
        self.large = {model: workload._replace(side=side) for model, workload in LARGE_MODELS.items()}
        self.workloads = [*self.large.values(), self.euler, self.lcm, self.sdxl, *self.real_time]
        self.device = "cpu" if rehearsal else "cuda"
        self.loading = {"backend": "onnxruntime" if rehearsal else "xla", "device": self.device}

    def bundle(self, model: str) -> Path:
        return self.folder / f"{model}.bundle"

    def make(self, model: str, *, taesd: bool = False) -> bool:
        return self.race.run(f"make {model}", stages.make, model, self.folder / model, self.rehearsal, taesd)

    def export(self, model: str, made: Future[bool]) -> bool:
        arguments = "export", self.folder / model, self.bundle(model)
        return made.result() and self.race.run(f"export {model}", stages.fewstep_command, *arguments)

    def modes(self, workloads: Sequence[Workload], *, fp8: bool = False) -> shortcuts.Modes:
        modes = ["eager", "compiled", *["compiled fp8"] * (fp8 and "fp8" in self.parts)]
        # Each shape takes long to compile, so fp8 gets only the first.
        return {mode: [(each, None) for each in (workloads[:1] if "fp8" in mode else workloads)] for mode in modes}

    def peers(self, model: str, made: Future[bool], modes: shortcuts.Modes) -> None:
        if made.result():
            self.race.run(f"diffusers {model}", stages.time_diffusers, self.folder / model, self.device, "fp16", modes)

    def ours(self, model: str, precision: str, cases: Sequence[Case], everywhere: Case | None = None) -> None:
        """Time `cases` through the library, and `everywhere` through the command and the server too."""
        bundle, loading = self.bundle(model), self.loading | {"precision": precision}
        name, on_xla = f"{model} {precision}", (stages.on_xla, GIGABYTES[model])
        commands = [everywhere] if everywhere else []
        self.race.run(f"fewstep {name}", *on_xla, ours.time_fewstep, bundle, loading, cases, commands)
        if everywhere and "server" in self.parts:
            self.race.run(f"server {name}", *on_xla, ours.time_server, bundle, loading, everywhere)
        if not self.rehearsal and any(map(importlib.util.find_spec, ("tensorrt", "tensorrt_rtx"))):
            arguments = "build", bundle, f"--precision={precision}", f"--size={cases[0].workload.side}"
            if self.race.run(f"build {name}", stages.fewstep_command, *arguments):
                loading |= {"backend": "tensorrt"}
                self.race.run(f"tensorrt {name}", ours.time_fewstep, bundle, loading, cases, commands)

    def quantize(self, model: str, precision: str, workload: Workload, after: Future[bool]) -> bool:
        gigabytes = GIGABYTES[model if model in LARGE_MODELS else "calibrate"]
        stage = stages.quantize, self.bundle(model), precision, workload, self.loading | {"low_memory": True}
        return after.result() and self.race.run(f"calibrate {precision}", stages.on_xla, gigabytes, *stage)

    def sd3(self, exported: Future[bool], variants: dict[str, Future[bool]]) -> None:
        fitted = self.race.run("tune", stages.fit_plans, "sd3-medium", self.bundle("stand-in"), self.euler)
        if not exported.result():
            return
        if fitted:
            stages.copy_plans(self.bundle("stand-in"), self.bundle("sd3-medium"), self.euler.side)
        euler = [Case(self.euler, plan) for plan in [None, *(shortcuts.PLANS if fitted else [])]]
        cases = [*euler, Case(self.lcm)]
        self.ours("sd3-medium", "fp16", cases, None if "fp8" in variants else euler[-1])
        for precision, made in variants.items():
            if made.result() and precision == "fp8":
                self.ours("sd3-medium", precision, cases, euler[-1])
            elif made.result():
                self.ours("sd3-medium", precision, cases[:1])

    def unets(self, models: dict[str, tuple[Future[bool], list[Workload]]], calibrated: Future[bool] | None) -> None:
        exported = [model for model, (made, _) in models.items() if self.export(model, made)]
        if calibrated:
            calibrated.result()  # these take over its share of the GPU
        for model in exported:
            self.ours(model, "fp16", list(map(Case, models[model][1])))

    def run(self) -> None:
        with ThreadPoolExecutor(16) as pool:
            lanes, calibrated = [], None
            if "sd3-medium" in self.parts:
                made = pool.submit(self.make, "sd3-medium")
                calibrated = exported = pool.submit(self.export, "sd3-medium", made)
                variants = {}
                for precision in "fp8", "int8":  # the second reuses the first one's statistics
                    if precision in self.parts:
                        calibrated = pool.submit(self.quantize, "sd3-medium", precision, self.euler, calibrated)
                        variants[precision] = calibrated
                modes = self.modes([self.euler, self.lcm], fp8=True)
                modes = shortcuts.with_matches(modes, self.euler, ["fp16", *variants.keys() & {"fp8"}], shortcuts.PLANS)
                lanes += [pool.submit(self.peers, "sd3-medium", made, modes), pool.submit(self.sd3, exported, variants)]
            unets = {}
            if "lcm-sdxl" in self.parts:
                unets["lcm-sdxl"] = pool.submit(self.make, "lcm-sdxl"), [self.sdxl]
            if "real-time" in self.parts:
                unets["lcm-sd15"] = pool.submit(self.make, "lcm-sd15", taesd=True), self.real_time
            lanes += [pool.submit(self.peers, model, made, self.modes(each)) for model, (made, each) in unets.items()]
            lanes.append(pool.submit(self.unets, unets, calibrated))
            if "tests" in self.parts:
                # Only these files are collected, since others import what a GPU machine may lack.
                files = {path for path in ROOT.glob("tests/**/test_*.py") if "mark.gpu" in path.read_text()}
                self.race.run("gpu tests", stages.command, *PYTEST, "-n", 3, *sorted(files - {ROOT / CUDA_TESTS}))
            for lane in lanes:
                lane.result()

    def run_large(self, model: str) -> None:
        case = Case(workload := self.large[model])
        with ThreadPoolExecutor(3) as pool:
            made = pool.submit(self.make, model)
            peers = pool.submit(self.peers, model, made, self.modes([workload], fp8=True))
            if (exported := pool.submit(self.export, model, made)).result():
                self.ours(model, "fp16", [case], None if "fp8" in self.parts else case)
                if "fp8" in self.parts and self.quantize(model, "fp8", workload, exported):
                    self.ours(model, "fp8", [case], case)
            peers.result()


def kernel_trials() -> list[object]:
    """Return the xla back end's cached timings of its candidate kernels."""
    from fewstep.backends.xla.choices import CACHE_FOLDER, Trial

    return [msgspec.json.decode(path.read_bytes(), type=Trial) for path in cache_path(CACHE_FOLDER).glob("*.json")]


@click.command()
@click.option("--out", type=click.Path(path_type=Path), default=ROOT / "build" / "gpu-check", help="For the results.")
@click.option("--seconds", default=560, show_default=True, help="Stages still running by then are stopped.")
@click.option("--rehearse", is_flag=True, help="Run on the CPU, at a tiny size, and compile nothing.")
@click.option("--without", type=click.Choice(PARTS), multiple=True, help="Leave this out. Repeatable.")
@click.option("--model", type=click.Choice(list(LARGE_MODELS)), help="Time only this model.")
def main(out: Path, seconds: int, without: tuple[str, ...], model: str | None, rehearse: bool) -> None:
    """Needs about 55 GB in the temporary folder, and a GPU of 80 GB."""
    if not rehearse and not find_gpus():
        raise click.ClickException("No NVIDIA GPU is visible. --rehearse runs the same stages on the CPU.")
    parts = set(PARTS) - set(without)
    if rehearse:
        parts.discard("tests")
    elif find_gpus()[0].capability < FP8_CAPABILITY:
        parts.discard("fp8")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*SOURCES, os.environ.get("PYTHONPATH")]))
        os.environ["XDG_CACHE_HOME"] = scratch  # with no winner on record, every kernel is tried
        # CUDA graphs are recorded on the second pass.
        rules = Rules(folder) if rehearse else Rules(folder, runs=3, warm_ups=2, settle_seconds=1)
        race = Race(seconds, rules, PRELOADED if rehearse else ())
        check = Check(race, folder, parts, rehearse)
        if "tests" in parts:
            race.run("CUDA layer tests", stages.command, *PYTEST, ROOT / CUDA_TESTS)
        if model:
            check.run_large(model)
        else:
            check.run()
        hardware, peer = "CPU" if rehearse else find_gpus()[0].name, shortcuts.peer_name("compiled")
        click.echo(write_report(race, hardware, check.workloads, peer, out, shortcuts.SOURCE, kernel_trials()))
    sys.exit(any(outcome.error for outcome in race.outcomes.values()))


if __name__ == "__main__":
    main()
