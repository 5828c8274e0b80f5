"""A server in a process of its own, on a free loopback port, for the serving benchmarks and tests."""

import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).resolve().parents[2]
FEWSTEP = ("-m", "fewstep_cli")


def wait_for[T](condition: Callable[[], T | None], seconds: float = 180) -> T:
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still false after {seconds} s")
        time.sleep(0.02)
    return value


def get(url: str) -> tuple[int, str]:
    """Return the status and text of an answer; the status is 0 if nothing listens yet."""
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()
    except OSError:
        return 0, ""


@dataclass
class Server:
    process: "subprocess.Popen[bytes]"
    log: Path
    url: str = ""

    def events(self, name: str) -> list[dict[str, Any]]:
        lines = [json.loads(line) for line in self.log.read_text().split("\n")[:-1] if line.startswith("{")]
        return [line for line in lines if line["event"] == name]

    def wait_for_event(self, name: str) -> dict[str, Any]:
        wait_for(lambda: self.events(name) or self.process.poll() is not None)
        if not self.events(name):
            raise RuntimeError(f"The server ended before it was {name}:\n{self.log.read_text()}")
        return self.events(name)[0]

    def connection(self) -> closing[HTTPConnection]:
        return closing(HTTPConnection(self.url.removeprefix("http://"), timeout=300))

    def metric(self, name: str, **labels: str) -> float:
        families = text_string_to_metric_families(get(f"{self.url}/metrics")[1])
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


@contextmanager
def serving(
    bundle: Path,
    *options: str,
    program: Sequence[str] = FEWSTEP,
    environment: Mapping[str, str] | None = None,
    until: str = "ready",
) -> Iterator[Server]:
    """Run `fewstep serve`, or a program that takes its arguments and logs as it does."""
    command = [sys.executable, *program, "serve", str(bundle), "--port", "0", *options]
    variables = {**os.environ, "FEWSTEP_API_KEY": "", **(environment or {})}
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stderr=log, cwd=ROOT, env=variables) as process,
    ):
        try:
            server = Server(process, Path(log.name))
            server.url = server.wait_for_event("listening")["url"]
            server.wait_for_event(until)
            yield server
        finally:
            process.kill()
