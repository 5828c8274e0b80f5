from pathlib import Path
from typing import Any

import click

from fewstep_cli import options
from fewstep_cli.adapter_options import adapter_options
from fewstep_cli.output import print_json, print_table, quiet_diffusers
from fewstep_cli.signals import cleaning_up
from fewstep_cli.source_options import lora_option, named_loras


@click.command("verify")
@options.bundle_argument
@click.option("--reference", metavar="MODEL", help="Also compare with diffusers running this folder or Hub id.")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    default="fewstep-verify.html",
    show_default=True,
    help="The report to write.",
)
@options.prompts_option
@click.option("--pictures", type=int, metavar="N", default=8, show_default=True, help="How many to compare.")
@click.option(
    "--min-psnr", type=float, metavar="DB", help="The least mean PSNR.  [default: the budget of what is compared]"
)
@click.option("--precision", type=click.Choice(options.PRECISIONS), help="Verify only this precision.")
@click.option("--plan", metavar="NAME", help="Verify only this plan.")
@options.sampling_options()
@lora_option("Apply a run-time LoRA to both sides. Repeatable.")
@adapter_options()
@options.backend_options
@options.trust_option
@options.json_option
@cleaning_up()
def command(bundle: str, reference: str | None, prompts: Path | None, as_json: bool, **given: Any) -> None:
    """Compare variants, engines and plans with the exported graphs.

    It writes an HTML report, and exits with 1 if any of them falls short.
    """
    settings = options.take_settings(given)
    given["loras"], settings["loras"] = named_loras(given["loras"])
    quiet_diffusers()
    with options.needs_extra("export"):
        from fewstep_calibration.prompts import read_prompts
        from fewstep_calibration.verify import verify
        from fewstep_calibration.verify.report import HEADER
    if reference is not None:
        with options.needs_extra("single-file"):
            import fewstep_calibration.verify.reference  # noqa: F401

    found = verify(
        bundle,
        read_prompts(prompts) if prompts else None,
        reference=reference,
        settings=settings,
        progress=True,
        **given,
    )
    if as_json:
        print_json(found)
    else:
        print_table(HEADER, [check.row for check in found.checks])
        header, rows = found.network_table
        if rows:
            click.echo("\nRelative error of each network:")
            print_table(header, rows)
        click.echo("\n".join(["", *found.notes, f"Wrote {found.page}"]))
    if not found.passed:
        failed = dict.fromkeys(check.subject for check in found.checks if check.faults)
        raise click.ClickException(f"Verification failed for {'; '.join(failed)}. See {found.page}.")
