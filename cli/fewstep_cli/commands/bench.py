from itertools import product
from typing import Any

import click

from fewstep import FewstepError, checks
from fewstep.backends import BACKENDS, PROVIDERS, resolve_device
from fewstep.bundle import Bundle
from fewstep.io.files import format_bytes
from fewstep.io.progress import progress_bar
from fewstep.request.planning import plan_for
from fewstep.request.settings import resolve
from fewstep_cli import options
from fewstep_cli.adapter_options import adapter_options
from fewstep_cli.output import print_json, print_table
from fewstep_cli.source_options import lora_option, named_loras

STAGES = ("encode", "condition", "denoise", "decode")


@click.command("bench")
@options.bundle_argument
@click.option(
    "--backend",
    "backends",
    type=click.Choice(BACKENDS),
    multiple=True,
    help="A back end to time. Repeatable.  [default: each that runs]",
)
@click.option(
    "--precision",
    "precisions",
    type=click.Choice(options.PRECISIONS),
    multiple=True,
    help="A precision to time. Repeatable.  [default: all]",
)
@click.option(
    "--plan",
    "plans",
    metavar="NAME",
    multiple=True,
    help="A plan to time beside the sampler. Repeatable.  [default: all]",
)
@options.device_options
@options.trust_option
@click.option(
    "--batch", "num_images_per_prompt", metavar="N", default=1, show_default=True, help="Pictures in a request."
)
@click.option(
    "--runs",
    type=click.IntRange(1, 1000),
    metavar="N",
    default=5,
    show_default=True,
    help="Timed requests, after a warm-up.",
)
@options.sampling_options()
@lora_option("Apply a run-time LoRA. Repeatable.")
@adapter_options()
@options.json_option
def command(
    bundle: str,
    backends: tuple[str, ...],
    precisions: tuple[str, ...],
    plans: tuple[str, ...],
    device: str | None,
    low_memory: bool,
    trust: str | None,
    runs: int,
    as_json: bool,
    **given: Any,
) -> None:
    """Measure speed and memory for each back end, precision and plan.

    Each combination runs in a new process. Times are medians, in seconds.
    """
    from fewstep_calibration.bench import measure

    loras, given["loras"] = named_loras(given["loras"])
    opened, settings = Bundle(bundle, trust), options.take_settings(given) | given
    # Mistakes are reported once, before any process is started.
    resolve(opened.manifest, "", settings)
    for name in plans:
        checks.choice("plans", name, opened.manifest.plans)
    for name in precisions:
        opened.graphs(name)
    kind = resolve_device(device, opened.manifest.precision).partition(":")[0]
    asked = [*backends, *precisions, *plans]
    backends = backends or tuple(name for name, on in PROVIDERS if on == kind)
    cases = list(product(backends, precisions or opened.precisions, [None, *(plans or opened.manifest.plans)]))
    measured, skipped = [], {}
    with progress_bar("Measuring", len(cases), show=True, unit="case") as bar:
        for backend, precision, plan in cases:
            loading = {
                "backend": backend,
                "precision": precision,
                "plan": "",
                "loras": loras,
                "device": device,
                "low_memory": low_memory,
                "trust": opened.hub and trust,
            }
            try:
                # As the request's own, a plan that does not cover it is refused. Here that needs no loading.
                request = settings | {"plan": plan}
                plan_for(opened, resolve(opened.manifest, "", request)[0])
                measured.append(measure({"bundle": bundle, **loading}, request, runs))
            except FewstepError as error:
                skipped[" ".join(filter(None, (backend, precision, plan)))] = str(error)
            bar.update()

    if as_json:
        print_json({"measurements": measured, "skipped": skipped})
    elif measured:
        click.echo(f"Batch {measured[0].batch}, on {measured[0].device}")
        print_table(
            [
                "backend",
                "precision",
                "plan",
                "size",
                "evaluations",
                "latency",
                *STAGES,
                "pictures/s",
                "cold start",
                "host",
                "GPU",
            ],
            [
                [
                    *(row.backend, row.precision, row.plan or "-", row.size, row.evaluations),
                    *(f"{seconds:.3f}" for seconds in (row.timing.seconds, *map(row.timing.stages.get, STAGES))),
                    *(f"{row.pictures_per_second:.2f}", f"{row.cold_start:.1f}"),
                    *("-" if size is None else format_bytes(size) for size in (row.host_bytes, row.device_bytes)),
                ]
                for row in measured
            ],
        )
    for case, reason in skipped.items():
        click.echo(f"Skipped {case}: {reason}", err=True)
    ran = {name for row in measured for name in ("auto", row.backend, row.precision, row.plan)}
    missed = [name for name in asked if name not in ran]
    if missed or not measured:
        raise click.ClickException(f"Could not measure {', '.join(missed) or 'anything'}, for the reasons above.")
