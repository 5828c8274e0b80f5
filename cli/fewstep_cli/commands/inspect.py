from collections.abc import Iterable, Iterator, Sequence

import click
import msgspec

from fewstep.bundle import Bundle
from fewstep.bundle.overview import Deployment, Overview, overview
from fewstep.io.files import format_bytes
from fewstep.manifest import Manifest
from fewstep.manifest.engines import SizeRange, format_sizes
from fewstep.presets import presets_for
from fewstep.request.canvas import SIDES, side_range
from fewstep.request.settings import OPTIONS
from fewstep_cli import options
from fewstep_cli.output import print_json, print_table


@click.command("inspect")
@options.bundle_argument
@options.json_option
def command(bundle: str, as_json: bool) -> None:
    """Describe a bundle, and the GPU memory that it needs."""
    found = overview(opened := Bundle(bundle))
    if as_json:
        return print_json(found)
    click.echo(f"{found.family}, exported by {found.exported_by}{', packed' if found.packed else ''}")
    click.echo(f"Defaults: {' '.join(_defaults(opened.manifest))}")
    presets = presets_for(opened, None, None, exact=False) if found.presets else []
    if found.recipe:
        click.echo(f"Optimized for {found.recipe}")
    _section(["made from", "source"], found.provenance.sources if found.provenance else ())
    _section(
        ["runs by default", "PSNR", "on"],
        (
            [preset, "exact" if preset.psnr is None else _decibels(preset.psnr), preset.device or "any device"]
            for preset in presets
        ),
    )
    names = dict.fromkeys(name for sizes in found.graphs.values() for name in sizes)
    _section(
        ["graph", *found.graphs],
        ([name, *(format_bytes(sizes.get(name, 0)) for sizes in found.graphs.values())] for name in names),
    )
    _section(
        ["variant", "quantizes", "PSNR"],
        (
            [name, ", ".join(v.graphs), _decibels(v.psnr) + ("" if v.passed else ", under its budget")]
            for name, v in found.variants.items()
        ),
    )
    _section(["plan", "steps", "evaluations", "PSNR", "fitted on", "guidance", "sizes", "adapters"], _plans(found))
    _section(
        ["precision", "runs on", "GPU memory", "with --low-memory", "sizes"],
        (_deployment(opened.manifest, deployment) for deployment in found.deployments),
    )
    if any(deployment.target is None for deployment in found.deployments):
        click.echo("+ Weights only: these back ends allocate activations as they run.")


def _defaults(manifest: Manifest) -> Iterator[str]:
    """Yield them as the options of `generate`, without those that are switched off or that the model lacks."""
    defaults = manifest.defaults
    yield f"--size {defaults.width}x{defaults.height}"
    lacks = {
        "guidance_scale": manifest.guidance == "none",
        "max_sequence_length": all(encoder.length for encoder in manifest.encoders),
    }
    for field in msgspec.structs.fields(defaults):
        flag, value = OPTIONS[field.name].flag, getattr(defaults, field.name)
        if flag and value != field.default and not lacks.get(field.name):
            values = value if isinstance(value, tuple) else [value]
            text = ",".join(str(each).removesuffix(".0") for each in values)
            yield flag if value is True else f"{flag} {text}"


def _section(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    if rows := list(rows):
        click.echo()
        print_table(header, rows)


def _decibels(psnr: float | None) -> str:
    return "not judged" if psnr is None else f"{psnr:.1f} dB"


def _plans(found: Overview) -> Iterable[list[str]]:
    for name, plan in found.plans.items():
        _, guidance, sizes, *adapters = plan.covers.described.values()
        covers = [guidance, sizes, ", ".join(filter(None, adapters)) or "-"]
        for steps, fit in {fit.num_inference_steps: fit for fit in plan.fits}.items():
            score = _decibels(fit.psnr) + (f", no better than {fit.matched_by}" if fit.matched_by else "")
            yield [
                name,
                str(steps),
                f"{fit.evaluations} of {fit.reference_evaluations}",
                score,
                plan.precision,
                *covers,
            ]


def _deployment(manifest: Manifest, deployment: Deployment) -> list[str]:
    memory = [
        format_bytes(count) + ("" if deployment.target else " +")
        for count in (deployment.memory, deployment.low_memory)
    ]
    if deployment.target is None:
        sizes = SizeRange(*zip(*(side_range(manifest, side) for side in SIDES), strict=True))
        return [deployment.precision, ", ".join(deployment.backends), *memory, str(sizes)]
    if deployment.missing:
        return [deployment.precision, str(deployment.target), "-", "-", f"none: build {', '.join(deployment.missing)}"]
    return [
        deployment.precision,
        str(deployment.target),
        *memory,
        f"{format_sizes(deployment.sizes)}, batch {deployment.batch}",
    ]
