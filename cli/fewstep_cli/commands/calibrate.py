from pathlib import Path
from typing import Any

import click

from fewstep_cli import options
from fewstep_cli.adapter_options import adapter_options
from fewstep_cli.output import print_json, print_table
from fewstep_cli.signals import cleaning_up


@click.command("calibrate")
@options.bundle_argument
@click.option("--precision", type=click.Choice(["int8", "fp8"]), required=True, help="The variant to make.")
@options.prompts_option
@click.option(
    "--min-psnr", type=float, metavar="DB", help="The least mean PSNR against the exported precision.  [default: 22]"
)
@click.option(
    "--pictures",
    type=int,
    metavar="N",
    help="How many to calibrate on; half as many are judged.  [default: one a prompt, up to 32]",
)
@click.option(
    "--activations",
    type=click.Choice(["auto", "static", "per-token"]),
    default="auto",
    help="How activations are scaled.  [default: auto, by each layer's error]",
)
@click.option("--attention", is_flag=True, help="Run attention in fp8 too.")
@click.option("--keep-t5", is_flag=True, help="Leave T5's or Qwen3's weights as they were exported.")
@options.sampling_options()
@adapter_options()
@options.backend_options
@options.json_option
@cleaning_up()
def command(bundle: str, precision: str, prompts: Path | None, as_json: bool, **given: Any) -> None:
    """Add an int8 or fp8 variant to a bundle.

    It quantizes as many layers as --min-psnr allows, and exits with 1 if that is under half of the work. Other
    commands use the variant only when they are given its --precision.
    """
    settings = options.take_settings(given)
    keywords = {name: value for name, value in given.items() if value is not None}
    with options.needs_extra("export"):
        from fewstep_calibration.prompts import read_prompts
        from fewstep_calibration.quantize import calibrate
        from fewstep_calibration.quantize.report import findings, tables

    report = calibrate(
        bundle, precision, read_prompts(prompts) if prompts else None, settings=settings, progress=True, **keywords
    )
    if as_json:
        print_json(report)
    else:
        for table in tables(report):
            print_table(*table)
            click.echo()
        click.echo("\n".join(findings(report)))
    if not report.passed:
        fate = "It is marked as failing" if report.stored else "It is dropped, since the bundle has one that passed"
        raise click.ClickException(
            f"The best {precision} variant misses {report.min_psnr:g} dB. {fate}. "
            "Lower --min-psnr or, if the bundle has T5 or Qwen3, try --keep-t5. The statistics are saved."
        )
