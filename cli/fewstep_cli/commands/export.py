from typing import Any

import click

from fewstep.io.files import format_bytes
from fewstep.manifest import files_in
from fewstep_cli import options
from fewstep_cli.signals import cleaning_up
from fewstep_cli.source_options import export_keywords, export_options


@click.command("export")
@click.argument("model")
@options.bundle_argument
@export_options("fp16")
@options.sampling_options("the model's")
@cleaning_up()
def command(model: str, bundle: str, **given: Any) -> None:
    """Turn a checkpoint into a bundle of ONNX graphs.

    MODEL is a diffusers folder, a .safetensors or .gguf file or a Hub id, and BUNDLE a new folder.
    The options from --size on set the bundle's defaults.
    """
    keywords = export_keywords(given)
    with options.needs_extra("export"):
        from fewstep_export.export import export

        made = export(model, bundle, defaults=options.take_settings(given), progress=True, **keywords)
    size = sum(file.size for file in files_in(made.manifest))
    click.echo(f"Wrote {bundle} ({made.manifest.precision}, {format_bytes(size)})")
