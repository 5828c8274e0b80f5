from pathlib import Path
from typing import Any

import click

from fewstep_cli import options
from fewstep_cli.adapter_options import adapter_options
from fewstep_cli.output import print_json, print_table
from fewstep_cli.signals import cleaning_up
from fewstep_cli.source_options import lora_option, named_loras


@click.command("tune")
@options.bundle_argument
@options.prompts_option
@click.option("--speedup", type=float, help="How many times fewer evaluations to make.  [default: 2]")
@click.option("--min-psnr", type=float, metavar="DB", help="Make the fewest evaluations that keep this mean PSNR.")
@click.option(
    "--name", "--plan", metavar="NAME", default="fast", show_default=True, help="The plan to make, or to fit again."
)
@lora_option("A run-time LoRA to cover, from 0 to this strength. Repeatable.")
@click.option(
    "--negative",
    "negative_prompts",
    multiple=True,
    metavar="TEXT",
    help="A negative prompt like your own. Repeatable.  [default: fewstep's own]",
)
@click.option(
    "--pictures", metavar="N", default=64, show_default=True, help="How many to record; a quarter are held out."
)
@click.option("--quick", is_flag=True, help="Fit one plan, without trying others, and compare it with two samplers.")
@options.coverage_options()
@adapter_options()
@options.backend_options
@options.precision_option("as exported")
@options.json_option
@cleaning_up()
def command(bundle: str, prompts: Path | None, as_json: bool, **given: Any) -> None:
    """Fit a plan that makes the same pictures in less time.

    The plan imitates the sampler that --sampler and the options after it describe, with fewer evaluations of the
    denoiser. With --precision, it is fitted on that variant, toward the pictures of the exported precision.
    Use it with --plan NAME.
    """
    from fewstep_calibration.prompts import read_prompts
    from fewstep_calibration.tune import tune
    from fewstep_calibration.tune.report import notes, scores

    settings = options.take_settings(given)
    given["loras"], settings["loras"] = named_loras(given["loras"])
    given["negative_prompts"] = given["negative_prompts"] or None
    report = tune(bundle, read_prompts(prompts) if prompts else None, settings=settings, progress=True, **given)
    if as_json:
        print_json(report)
    else:
        print_table(*scores(report))
        click.echo(f"\nWrote plan {report.name}: {report.evaluations} of {report.reference_evaluations} evaluations.")
        click.echo(f"It covers {report.covers}.")
        click.echo(f"Use it with --plan {report.name}. See its pictures in {report.page}")
    for note in notes(report):
        click.echo(f"Note: {note}", err=True)
