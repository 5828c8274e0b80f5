import dataclasses
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import click
from PIL import Image

import fewstep
from fewstep.bundle import Bundle
from fewstep.io.files import user_path
from fewstep.io.progress import progress_bar
from fewstep.io.storage import flush_to_disk, replacing, require_writable, temporary_beside
from fewstep.request.planning import plan_for
from fewstep.request.settings import resolve
from fewstep.result import Truncation
from fewstep_cli import options
from fewstep_cli.adapter_options import adapter_options
from fewstep_cli.output import print_json
from fewstep_cli.signals import cleaning_up
from fewstep_cli.source_options import lora_option, named_loras

FORMATS = (".png", ".jpg", ".jpeg", ".webp")
NOTE_CHARACTERS = 200


@click.command("generate")
@options.bundle_argument
@click.argument("prompts", metavar="[PROMPT]...", nargs=-1)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The file to write; several pictures are numbered.  [default: a new fewstep-N.png]",
)
@click.option("--overwrite", is_flag=True, help="Replace a file that is not one of fewstep's PNGs.")
@click.option(
    "-n", "--count", "num_images_per_prompt", type=int, metavar="N", help="Pictures for each prompt.  [default: 1]"
)
@options.request_options()
@lora_option("Apply a LoRA, if the bundle was exported with --lora-rank. Repeatable.")
@adapter_options()
@options.load_options
@options.json_option
@cleaning_up()
def command(
    bundle: str, prompts: tuple[str, ...], output: Path | None, overwrite: bool, as_json: bool, **given: Any
) -> None:
    """Make pictures.

    Each PROMPT makes its own, so put quotes around the words of one.
    """
    loading = {name: given.pop(name) for name in ("backend", "device", "precision", "exact", "low_memory")}
    loading["loras"], given["loras"] = named_loras(given["loras"])
    trust = given.pop("trust")
    settings = options.take_settings(given) | given
    # Mistakes are found before the model is loaded, which can take a minute.
    opened = Bundle(bundle, trust)
    pictures = resolve(opened.manifest, prompts[0] if len(prompts) == 1 else prompts or None, settings)
    plan_for(opened, pictures[0])
    named = None if output is None else _named_paths(user_path(output), pictures, overwrite)
    require_writable(named[0].parent if named else Path())
    free_names = (Path(f"fewstep-{at}.png") for at in count(1))

    with progress_bar("Loading", None, show=True) as bar:
        bar.bar_format = "{desc}: {elapsed}"
        pipeline = fewstep.load(opened, plan=given["plan"], **loading)
    if pipeline.plan and not given["plan"]:  # the bundle's own, which runs only where it covers a picture
        pictures = [pipeline.prepare(**vars(picture))[0] for picture in pictures]
    paths, truncated, timings = list[Path](), list[Truncation](), defaultdict[str, float](float)
    with pipeline, progress_bar("Generating", None, show=True) as bar:

        def advance(step: fewstep.Step) -> None:
            bar.total = step.total * len(pictures)
            bar.update(len(step.pictures))

        # Each batch is written as it ends, so a run that is stopped keeps what it has made.
        size = pipeline.batch_size(pictures[0])
        for first in range(0, len(pictures), size):
            result = pipeline.render(pictures[first : first + size], callback_on_step_end=advance)
            for image, seed in zip(result.images, result.seeds, strict=True):
                paths.append(_save_as(image, named[len(paths)]) if named else _save_new(image, free_names))
                if not as_json:
                    if sys.stdout and sys.stdout.isatty():
                        bar.clear()
                    click.echo(f"Wrote {paths[-1]} (seed {seed})")
            truncated += [dataclasses.replace(each, picture=first + each.picture) for each in result.truncated]
            for stage, seconds in result.timings.items():
                timings[stage] += seconds

    for encoder, text in dict.fromkeys((each.encoder, each.text) for each in truncated):
        more = "..." if len(text) > NOTE_CHARACTERS else ""
        click.echo(
            f"Note: the prompt is too long for {encoder}, which left out {text[:NOTE_CHARACTERS]!r}{more}", err=True
        )
    if as_json:
        print_json({"files": list(map(str, paths)), "settings": pictures, "truncated": truncated, "timings": timings})


def _save_as(image: Image.Image, path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as temporary:
        image.save(temporary, quality=95)
    return path


def _save_new(image: Image.Image, names: Iterator[Path]) -> Path:
    """Take the first name that is free only now, since other commands may be filling the same folder."""
    with temporary_beside(Path("fewstep.png")) as temporary:
        image.save(temporary)
        flush_to_disk(temporary)
        while True:
            with suppress(FileExistsError):
                (path := next(names)).touch(exist_ok=False)
                return temporary.replace(path)


def _named_paths(output: Path, pictures: Sequence[fewstep.Settings], overwrite: bool) -> list[Path]:
    if output.suffix.lower() not in FORMATS:
        raise click.BadParameter(f"{str(output)!r} must end in one of {', '.join(FORMATS)}.", param_hint="-o")
    if output.suffix.lower() in (".jpg", ".jpeg") and pictures[0].transparent:
        raise click.BadParameter(
            "The image has transparency, which a JPEG would lose. Use .png or .webp.", param_hint="-o"
        )
    numbered = [output.with_stem(f"{output.stem}-{at + 1}") for at in range(len(pictures))]
    paths = [output] if len(pictures) == 1 else numbered
    for path in paths:
        if path.exists() and not path.is_file():
            raise click.ClickException(f"{path} exists and is not a file. Name another with -o.")
        if path.exists() and not overwrite and not _is_ours(path):
            raise click.ClickException(
                f"{path} exists and is not a PNG that fewstep made. Rename it, or add --overwrite."
            )
    return paths


def _is_ours(path: Path) -> bool:
    with suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(path, formats=["PNG"]) as image:
        return "fewstep" in image.info
    return False
