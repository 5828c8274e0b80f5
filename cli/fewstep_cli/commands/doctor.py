import click

from fewstep.backends import gpus
from fewstep.backends.diagnosis import diagnose
from fewstep.io.files import format_bytes
from fewstep_cli import options
from fewstep_cli.output import print_json, print_table


@click.command("doctor")
@options.json_option
def command(as_json: bool) -> None:
    """Say which back ends work here, and what to install."""
    found = diagnose()
    if as_json:
        return print_json(found)
    for index, gpu in enumerate(gpus.find_gpus()):
        click.echo(f"cuda:{index}  {gpu.name}, sm{gpu.capability}, {format_bytes(gpu.memory)}")
    findings = {f"{name} on {kind}": each for kind, named in found.backends.items() for name, each in named.items()}
    findings["fewstep build"] = found.build
    print_table(["", "works", ""], ([name, "yes" if f.works else "no", f.detail] for name, f in findings.items()))
