"""Running stages in processes of their own, side by side, and timing each with the others paused. POSIX only.

Compiling takes minutes and timing takes seconds, so this fits many contestants into a short run. A stage that
fails or hangs costs only its own rows.
"""

import enum
import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import psutil
from PIL import Image

from benchmarks.harness.workloads import Workload
from fewstep_calibration.bench import Timing, peak_host_memory, prompt_for, time_runs

# From a prompt to a picture on the host, and the seconds of each stage where those are known.
Generate = Callable[[str], tuple[Image.Image, Mapping[str, float]]]


class Rules(NamedTuple):
    pictures: Path  # the folder for each contestant's first picture
    runs: int = 1
    warm_ups: int = 1
    settle_seconds: float = 0  # for a GPU to finish what a paused process had queued


class Memory(NamedTuple):
    host_bytes: int | None = None
    device_bytes: int | None = None


class Row(msgspec.Struct):
    workload: str
    contestant: str
    timing: Timing
    cpu_seconds: float  # the mean of a run, over all threads and child processes
    memory: Memory
    rivals: Sequence[str]  # the contestants whose pictures are as good


class Outcome(msgspec.Struct):
    seconds: float
    error: str | None


class _Request(enum.Enum):
    PAUSE = enum.auto()
    RESUME = enum.auto()


class Track:
    """What a stage uses to time contestants and to send their rows to the race."""

    def __init__(self, connection: Connection, rules: Rules) -> None:
        self._connection, self._rules = connection, rules

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Pause every other stage for the length of the block."""
        self._connection.send(_Request.PAUSE)
        self._connection.recv()
        try:
            yield
        finally:
            self._connection.send(_Request.RESUME)

    def time(
        self,
        workload: Workload,
        contestant: str,
        generate: Generate,
        device_bytes: Callable[[], int | None] | None,
        rivals: Sequence[str] = (),
    ) -> None:
        """Warm a contestant up and time it. Without `device_bytes` it runs elsewhere, and no memory is reported."""
        for _ in range(self._rules.warm_ups):
            picture, _ = generate(prompt_for(0))
        picture.save(workload.picture_path(self._rules.pictures, contestant), compress_level=1)
        with self.alone():
            before = _cpu_seconds()
            timing = time_runs(lambda prompt: generate(prompt)[1], self._rules.runs)
            cpu_seconds = (_cpu_seconds() - before) / self._rules.runs
        memory = Memory(peak_host_memory(), device_bytes()) if device_bytes else Memory()
        self._connection.send(Row(workload.name, contestant, timing, cpu_seconds, memory, rivals))


class Race:
    def __init__(self, seconds: float, rules: Rules, preload: Sequence[str] = ()) -> None:
        """Modules in `preload` are imported once for all stages, which saves time and inflates each one's memory."""
        self.rules, self.rows, self.outcomes = rules, list[Row](), dict[str, Outcome]()
        self._deadline = time.monotonic() + seconds
        self._running: set[int] = set()
        self._alone = threading.Lock()
        self._context: Any = multiprocessing.get_context("forkserver" if preload else "spawn")
        self._context.set_forkserver_preload(list(preload))

    def run(self, name: str, stage: Callable[..., object], *arguments: object) -> bool:
        """Call `stage(track, *arguments)` in a new process, and return whether it succeeded."""
        started = time.monotonic()
        ours, theirs = self._context.Pipe()
        process = self._context.Process(target=_enter, args=(stage, theirs, self.rules, arguments))
        process.start()
        theirs.close()
        try:
            error = self._serve(ours)
        except (EOFError, ConnectionError):
            error = "its process died"
        except TimeoutError:
            error = "out of time"
        finally:
            self._running.discard(process.pid or 0)
            _signal(process.pid or 0, signal.SIGKILL)
            process.kill()
            process.join()
        self.outcomes[name] = Outcome(time.monotonic() - started, error)
        print(f"{name}: {error or 'done'} ({self.outcomes[name].seconds:.0f} s)", flush=True)
        return error is None

    def _serve(self, connection: Connection) -> str | None:
        pid = self._receive(connection)
        with self._alone:
            self._running.add(pid)
        connection.send("go")
        while True:
            match self._receive(connection):
                case _Request.PAUSE:
                    with self._others_paused(pid):
                        connection.send("go")
                        self._receive(connection)
                case Row() as row:
                    self.rows.append(row)
                case error:
                    return error

    def _receive(self, connection: Connection) -> Any:
        if not connection.poll(max(self._deadline - time.monotonic(), 0)):
            raise TimeoutError
        return connection.recv()

    @contextmanager
    def _others_paused(self, pid: int) -> Iterator[None]:
        with self._alone:
            others = self._running - {pid}
            try:
                for other in others:
                    _signal(other, signal.SIGSTOP)
                time.sleep(self.rules.settle_seconds if others else 0)
                yield
            finally:
                for other in others:
                    _signal(other, signal.SIGCONT)


def _cpu_seconds() -> float:
    this = psutil.Process()
    return sum(sum(process.cpu_times()[:4]) for process in [this, *this.children(recursive=True)])


def _signal(group: int, number: int) -> None:
    with suppress(ProcessLookupError):
        if group:
            os.killpg(group, number)


def _enter(stage: Callable[..., object], connection: Connection, rules: Rules, arguments: tuple[object, ...]) -> None:
    os.setsid()  # so that a compiler's subprocesses are paused and killed with it
    connection.send(os.getpid())
    connection.recv()
    try:
        stage(Track(connection, rules), *arguments)
        connection.send(None)
    except Exception as error:
        traceback.print_exc()
        connection.send(f"{type(error).__name__}: {str(error)[:300]}")
