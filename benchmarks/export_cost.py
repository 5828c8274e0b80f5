"""Time `fewstep export` beside copying the checkpoint, and watch its memory. Linux only."""

import shutil
import tempfile
from pathlib import Path

import click

from benchmarks.harness.timing import command_cost, seconds


@click.command()
@click.argument("checkpoint", type=click.Path(exists=True, path_type=Path))
@click.argument("bundle", type=click.Path(path_type=Path))
def main(checkpoint: Path, bundle: Path) -> None:
    """Copy CHECKPOINT and delete the copy, then export it to BUNDLE."""
    with tempfile.TemporaryDirectory(dir=bundle.parent) as scratch:
        copying = seconds(lambda: shutil.copytree(checkpoint, Path(scratch) / "copy"))
    exporting, peak = command_cost("export", checkpoint, bundle)
    click.echo(f"copy {copying:.1f} s, export {exporting:.1f} s ({exporting / copying:.1f}x), peak {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
