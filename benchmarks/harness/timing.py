"""Timing a call or a command."""

import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import click


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def command_cost(*arguments: object) -> tuple[float, int]:
    """Run `fewstep`, and return its seconds and its peak memory without mapped files. Linux only."""
    command = [sys.executable, "-m", "fewstep_cli", *map(str, arguments)]
    started, peak = time.perf_counter(), 0
    with subprocess.Popen(command) as process:
        while process.poll() is None:
            if found := re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peak = max(peak, int(found[1]) * 1024)
            time.sleep(0.02)
    if process.returncode:
        raise click.ClickException(f"{' '.join(command)} ended with {process.returncode}")
    return time.perf_counter() - started, peak
