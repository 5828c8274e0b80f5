"""Time `fewstep build`, and watch its memory. Linux only."""

from pathlib import Path

import click

from benchmarks.export_cost import FEWSTEP, watch


@click.command()
@click.argument("bundle", type=click.Path(exists=True, path_type=Path))
@click.option("--gpu", default="sm89", show_default=True)
def main(bundle: Path, gpu: str) -> None:
    """Add engines to BUNDLE, which should have none yet."""
    seconds, peak = watch([*FEWSTEP, "build", str(bundle), "--gpu", gpu, "--no-check"])
    click.echo(f"build {seconds:.1f} s, peak {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
