"""`fewstep bench`: latency, throughput, memory and cold start."""

import functools
import itertools
import multiprocessing
import os
import re
import statistics
import sys
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import msgspec

import fewstep
from fewstep.backends import gpus
from fewstep.request.planning import plan_for

# No timed prompt comes twice in a process, so the prompt cache does not flatter the times.
_runs = itertools.count(1)


class Timing(msgspec.Struct, frozen=True):
    seconds: float  # the median
    fastest: float
    slowest: float
    stages: dict[str, float]


class Measurement(msgspec.Struct, frozen=True):
    backend: str
    device: str
    precision: str
    plan: str | None
    size: str
    batch: int
    evaluations: int
    timing: Timing
    pictures_per_second: float
    cold_start: float  # from process start to the first picture
    host_bytes: int | None
    device_bytes: int | None


def prompt_for(run: int) -> str:
    return f"{run} red foxes in deep snow"


def generate_with(pipeline: fewstep.Pipeline, settings: Mapping[str, Any], prompt: str) -> fewstep.Result:
    """Make the pictures of one timed run. A model that reads no text is given no prompt."""
    return pipeline.generate(prompt if pipeline.bundle.manifest.encoders else None, seed=0, **settings)


def time_runs(run: Callable[[str], Mapping[str, float]], runs: int) -> Timing:
    """Time a function from a prompt to finished pictures on the host. It returns its seconds by stage."""
    seconds, stages = [], []
    for index in itertools.islice(_runs, runs):
        started = time.perf_counter()
        stages.append(run(prompt_for(index)))
        seconds.append(time.perf_counter() - started)
    by_stage = {name: statistics.median(stage[name] for stage in stages) for name in stages[0] if name != "total"}
    return Timing(statistics.median(seconds), min(seconds), max(seconds), by_stage)


def peak_host_memory() -> int | None:
    """Return the most memory that this process has had resident, mapped files included."""
    if sys.platform == "win32":
        return None
    # On Linux, getrusage counts the peak of the process that started this one too. Some sandboxes have nothing else.
    if sys.platform == "linux" and (peak := re.search(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes())):
        return 1024 * int(peak[1])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def measure(loading: Mapping[str, Any], settings: Mapping[str, Any], runs: int) -> Measurement:
    """Measure `fewstep.load(**loading).generate(**settings)` in a new process, whose start and memory are its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _end_with_parent) as process:
        try:
            return process.submit(_measure, loading, settings, runs, time.time()).result()
        except BrokenProcessPool as error:
            raise fewstep.BackendError("The process was killed, most likely for memory. Try --low-memory.") from error


def _end_with_parent() -> None:
    """A worker whose command was killed would keep the model on the GPU for good."""

    def watch(parent: BaseProcess) -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, args=[multiprocessing.parent_process()], daemon=True).start()


def _measure(loading: Mapping[str, Any], settings: Mapping[str, Any], runs: int, started: float) -> Measurement:
    with fewstep.load(**loading) as pipeline:
        generate = functools.partial(generate_with, pipeline, settings)
        first = generate(prompt_for(0)).settings
        cold_start = time.time() - started
        timing = time_runs(lambda prompt: generate(prompt).timings, runs)
        backend = pipeline.executor.backend
        return Measurement(
            backend=backend.name,
            device="cpu" if backend.device == "cpu" else gpus.find_gpus()[gpus.device_index(backend.device)].name,
            precision=pipeline.precision,
            plan=first[0].plan,
            size=f"{first[0].width}x{first[0].height}",
            batch=len(first),
            evaluations=plan_for(pipeline.bundle, first[0]).cost,
            timing=timing,
            pictures_per_second=len(first) / timing.seconds,
            cold_start=cold_start,
            host_bytes=peak_host_memory(),
            device_bytes=backend.peak_memory(),
        )
