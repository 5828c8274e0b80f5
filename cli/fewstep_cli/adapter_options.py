"""The options for ControlNets and an IP-Adapter. Every command that makes pictures takes the same ones."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from fewstep.io.files import user_path
from fewstep_cli.options import Decorator, combined
from fewstep_cli.source_options import split_scale

_PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif")


def _pictures(values: Sequence[str]) -> tuple[list[Path], float | None]:
    """Return the pictures of several PICTURE[:SCALE], each of which may be a folder, and their one scale."""
    pictures, scales = [], set()
    for location, scale in map(split_scale, values):
        if not (location and (path := user_path(location)).exists()):
            raise click.BadParameter(f"{location!r} does not exist. Name a picture, or a folder of them.")
        inside = (file for file in path.glob("[!.]*") if file.suffix.lower() in _PICTURE_SUFFIXES)
        if not (found := sorted(inside) if path.is_dir() else [path]):
            raise click.BadParameter(f"{location!r} holds no pictures. They end in {', '.join(_PICTURE_SUFFIXES)}.")
        pictures += found
        scales |= {scale} - {None}
    if len(scales) > 1:
        raise click.BadParameter(f"{' and '.join(values)} have different scales. Give one for all of these pictures.")
    return pictures, next(iter(scales), None)


def _controls(_: click.Context, __: click.Parameter, values: Sequence[str]) -> dict[str, Any]:
    by_name: dict[str, list[str]] = {}
    for value in values:
        name, _equals, location = value.partition("=")
        if not location:
            raise click.BadParameter(f"{value!r} must be NAME=PICTURE, as in depth=room.png:0.7.")
        by_name.setdefault(name, []).append(location)
    found = {name: _pictures(each) for name, each in by_name.items()}
    counts = {len(pictures) for pictures, _scale in found.values()}
    if len(counts - {1}) > 1:
        raise click.BadParameter(
            f"The ControlNets have {sorted(counts)} pictures. Give each one, or as many as the rest."
        )
    rows = [{name: each[at % len(each)] for name, (each, _) in found.items()} for at in range(max(counts, default=0))]
    scales = {name: scale for name, (_, scale) in found.items() if scale is not None}
    return {"control_image": _one_or_all(rows), "controlnet_conditioning_scale": scales or None}


def _ip_images(_: click.Context, __: click.Parameter, values: Sequence[str]) -> dict[str, Any]:
    pictures, scale = _pictures(values)
    return {"ip_adapter_image": _one_or_all(pictures), "ip_adapter_scale": scale}


def _shares(_: click.Context, __: click.Parameter, values: Sequence[str]) -> dict[str, float] | float | None:
    shares = {name: click.FLOAT(share) for name, _equals, share in (value.rpartition("=") for value in values)}
    if len(shares) < len(values) or ("" in shares and len(shares) > 1):
        raise click.BadParameter("Give one share for all ControlNets, or NAME=SHARE once for each.")
    return shares.get("", shares or None)


def _one_or_all(values: Sequence[object]) -> object:
    return values[0] if len(values) == 1 else values or None


def _as_keywords(command: Callable[..., Any]) -> Callable[..., Any]:
    """--control and --ip-image each parse to two keywords, the pictures and their scale. Pass those on apart."""

    @functools.wraps(command)
    def call(*, control_image: dict[str, Any], ip_adapter_image: dict[str, Any], **others: Any) -> Any:
        return command(**control_image, **ip_adapter_image, **others)

    return call


def adapter_options() -> Decorator:
    """The command receives these options as keywords of `Pipeline.generate`."""
    several = "Repeat it, or name a folder, for a picture for each prompt."
    shares: dict[str, Any] = {"multiple": True, "metavar": "[NAME=]SHARE", "callback": _shares}
    return combined(
        click.option(
            "--control",
            "control_image",
            multiple=True,
            metavar="NAME=PICTURE[:SCALE]",
            callback=_controls,
            help=f"An edge, depth or other map for one of the bundle's ControlNets. {several}",
        ),
        click.option(
            "--control-start", "control_guidance_start", help="When ControlNets start.  [default: 0]", **shares
        ),
        click.option("--control-end", "control_guidance_end", help="When they end.  [default: 1]", **shares),
        click.option(
            "--ip-image",
            "ip_adapter_image",
            multiple=True,
            metavar="PICTURE[:SCALE]",
            callback=_ip_images,
            help=f"A picture for the bundle's IP-Adapter to read as a prompt. {several}",
        ),
        _as_keywords,
    )
