"""Options that name LoRAs and the parts of a checkpoint, and the others of an export."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from typing import Any, get_args

import click

from fewstep.manifest import FloatPrecision
from fewstep.manifest.schedules import Prediction
from fewstep_cli.options import Decorator, combined


def split_scale(value: str) -> tuple[str, float | None]:
    """Read PATH[:SCALE]."""
    before, _colon, after = value.rpartition(":")
    with suppress(ValueError):  # a colon may be part of the path
        return (before, float(after)) if before else (value, None)
    return value, None


def _strengths(_: click.Context, __: click.Parameter, values: Sequence[str]) -> dict[str, float]:
    strengths: dict[str, float] = {}
    for location, strength in map(split_scale, values):
        strengths[location] = strengths.get(location, 0.0) + (1.0 if strength is None else strength)
    return strengths


def _by_name(example: str, _: click.Context, __: click.Parameter, values: Sequence[str]) -> dict[str, str]:
    components: dict[str, str] = {}
    for value in values:
        name, _equals, location = value.partition("=")
        if not location or name in components:
            raise click.BadParameter(f"{value!r} must be NAME=PATH, once for each name, as in {example}.")
        components[name] = location
    return components


def lora_option(text: str) -> Decorator:
    return click.option("--lora", "loras", multiple=True, metavar="FILE[:SCALE]", callback=_strengths, help=text)


def named_loras(strengths: dict[str, float]) -> tuple[dict[str, str], dict[str, float]]:
    """Name each file as briefly as tells them apart, since names are written into pictures and paths are private."""
    names = [
        PurePath(click.format_filename(location)).name.removesuffix(".safetensors") or "lora" for location in strengths
    ]
    names = [f"{name}-{at + 1}" if len(set(names)) < len(names) else name for at, name in enumerate(names)]
    return dict(zip(names, strengths, strict=True)), dict(zip(names, strengths.values(), strict=True))


config_option = click.option(
    "--config",
    metavar="MODEL",
    help="The diffusers model with a single file's configs and tokenizers.  [default: its base on the Hub]",
)
_KEYWORDS = ("precision", "variant", "prediction_type", "components", "config", "loras", "lora_rank")
_ADAPTER_KEYWORDS = ("controlnets", "ip_adapter", "ip_encoder")
_source_options = combined(
    click.option(
        "--component",
        "components",
        multiple=True,
        metavar="NAME=PATH",
        callback=partial(_by_name, "vae=vae.safetensors"),
        help="Take a component, such as unet, vae or text_encoder, from this file, folder or Hub id. Repeatable.",
    ),
    config_option,
    lora_option("Merge a LoRA into the weights. Repeatable."),
    click.option("--lora-rank", type=int, metavar="R", help="Allow LoRAs at run time, up to this total rank."),
    click.option(
        "--controlnet",
        "controlnets",
        multiple=True,
        metavar="NAME=MODEL",
        callback=partial(_by_name, "depth=depth.safetensors"),
        help="Add a ControlNet from a folder, a file or a Hub id, under a name of your choice. Repeatable.",
    ),
    click.option("--ip-adapter", metavar="FILE", help="Add an IP-Adapter, plain or Plus, to SD 1.5 or SDXL."),
    click.option("--ip-encoder", metavar="MODEL", help="Its image encoder.  [default: the image_encoder beside it]"),
)


def export_options(precision: str) -> Decorator:
    """`precision` says in words which is the default. `export_keywords` reads these."""
    return combined(
        click.option(
            "--precision",
            type=click.Choice(get_args(FloatPrecision)),
            help=f"The precision of the graphs.  [default: {precision}]",
        ),
        click.option("--no-t5", is_flag=True, help="Leave out SD3's third text encoder."),
        click.option("--variant", metavar="NAME", help="Which weight files to read, as in model.NAME.safetensors."),
        click.option(
            "--prediction-type",
            type=click.Choice(get_args(Prediction)),
            help="What a UNet predicts.  [default: as its file or scheduler says]",
        ),
        _source_options,
    )


def export_keywords(given: dict[str, Any]) -> dict[str, Any]:
    """Take `export_options` out of a command's values, and return those that were given as keywords of `export`."""
    keywords = {name: value for name in (*_KEYWORDS, *_ADAPTER_KEYWORDS) if (value := given.pop(name)) is not None}
    return keywords | ({"t5": False} if given.pop("no_t5") else {})
