"""Time `fewstep export` beside copying the checkpoint, and watch its memory. Linux only."""

import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

FEWSTEP = [sys.executable, "-m", "fewstep_cli"]


def watch(command: list[str]) -> tuple[float, int]:
    """Run a command, and return its seconds and its peak anonymous memory. Mapped files can always be dropped."""
    started, peak = time.perf_counter(), 0
    with subprocess.Popen(command) as process:
        while process.poll() is None:
            if found := re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peak = max(peak, int(found[1]) * 1024)
            time.sleep(0.02)
    if process.returncode:
        raise click.ClickException(f"{' '.join(command)} ended with {process.returncode}")
    return time.perf_counter() - started, peak


@click.command()
@click.argument("checkpoint", type=click.Path(exists=True, path_type=Path))
@click.argument("bundle", type=click.Path(path_type=Path))
def main(checkpoint: Path, bundle: Path) -> None:
    """Copy CHECKPOINT and delete the copy, then export it to BUNDLE."""
    with tempfile.TemporaryDirectory(dir=bundle.parent) as scratch:
        started = time.perf_counter()
        shutil.copytree(checkpoint, Path(scratch) / "copy")
        copying = time.perf_counter() - started
    seconds, peak = watch([*FEWSTEP, "export", str(checkpoint), str(bundle)])
    click.echo(f"copy {copying:.1f} s, export {seconds:.1f} s ({seconds / copying:.1f}x), peak {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
