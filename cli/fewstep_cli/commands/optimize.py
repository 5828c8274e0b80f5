from pathlib import Path
from typing import Any

import click

from fewstep_cli import options
from fewstep_cli.adapter_options import adapter_options
from fewstep_cli.output import print_json, print_table
from fewstep_cli.signals import cleaning_up
from fewstep_cli.source_options import export_keywords, export_options


@click.command("optimize")
@click.argument("model")
@options.bundle_argument
@click.option("--gpu", metavar="smNN", help="The kind of GPU to optimize for.  [default: this machine's, or the CPU]")
@click.option(
    "--min-psnr", type=float, metavar="DB", help="The least mean PSNR against the exact picture.  [default: 30]"
)
@options.prompts_option
@click.option("--like", metavar="OLD_BUNDLE", help="Take the options that are left out from this bundle.")
@export_options("fp16, or fp32 for the CPU")
@options.coverage_options("the model's")
@adapter_options()
@options.backend_options
@options.json_option
@cleaning_up()
def command(model: str, bundle: str, prompts: Path | None, as_json: bool, **given: Any) -> None:
    """Turn a checkpoint into a bundle that is fast by default.

    It exports, tunes, calibrates, builds and verifies. The fastest precision and plan that keep --min-psnr then run
    with no option, and --exact goes without them. If it is stopped, repeat the command to resume.
    """
    exporting = export_keywords(given)
    with options.needs_extra("export"):
        from fewstep_calibration.optimize import optimize
        from fewstep_calibration.optimize.report import findings, table
        from fewstep_calibration.prompts import read_prompts
        from fewstep_calibration.steering import split_steering

        exporting["defaults"], steering = split_steering(options.take_settings(given))
        texts = read_prompts(prompts) if prompts else None
        report = optimize(model, bundle, texts, exporting=exporting, steering=steering, progress=True, **given)
    if as_json:
        print_json(report)
    else:
        print_table(*table(report))
        click.echo("\n".join(["", *findings(report)]))
    for note in report.notes:
        click.echo(f"Note: {note}", err=True)
