"""Time `fewstep build`, and watch its memory. Linux only."""

import os
from pathlib import Path

import click

from benchmarks.harness.timing import command_cost
from fewstep.io.build_cache import LIMIT_VARIABLE


@click.command()
@click.argument("bundle", type=click.Path(exists=True, path_type=Path))
@click.option("--gpu", default="sm89", show_default=True)
@click.option("--size", "sizes", multiple=True, metavar="WxH[:WxH]", help="Repeatable.")
def main(bundle: Path, gpu: str, sizes: tuple[str, ...]) -> None:
    """Add engines to BUNDLE, which should have none yet."""
    os.environ[LIMIT_VARIABLE] = "0"
    options = [f"--size={size}" for size in sizes]
    seconds, peak = command_cost("build", bundle, "--gpu", gpu, "--no-check", *options)
    click.echo(f"build {seconds:.1f} s, peak {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
