"""Sample pictures for ControlNets and the IP-Adapter, as `calibrate`, `tune` and `verify` take them."""

from collections.abc import Mapping
from typing import Any, cast

from PIL import Image, ImageOps

from fewstep.errors import invalid
from fewstep.io.images import read_image
from fewstep.manifest import Manifest
from fewstep.request.adapters import STEERING_OPTIONS
from fewstep.request.keywords import Options
from fewstep.request.options import as_list
from fewstep_calibration.prompts import HELD_OUT_SHARE


def split_steering(settings: Options) -> tuple[Options, Options]:
    """Return the other settings, and those of ControlNets and the IP-Adapter."""
    steering = {name: value for name, value in settings.items() if name in STEERING_OPTIONS}
    others = {name: value for name, value in settings.items() if name not in steering}
    return cast(Options, others), cast(Options, steering)


def steering_pictures(manifest: Manifest, settings: Options, turn: int, *, held_out: bool) -> dict[str, Any]:
    """Return the samples for picture number `turn`, as keywords. Of several, the last quarter are held out.

    A map is cropped to the size in `settings`, or else to the bundle's.
    """
    given: Mapping[str, Any] = settings
    size = given.get("width") or manifest.defaults.width, given.get("height") or manifest.defaults.height

    def cropped(source: object) -> Image.Image:
        return ImageOps.fit(read_image("control_image", source, background=None), size, Image.Resampling.LANCZOS)

    pictures = {}
    for name in ("control_image", "ip_adapter_image"):
        if isinstance(choices := as_list(given.get(name)), list):
            if not choices:
                raise invalid(name, choices, "give at least one picture, or leave this out")
            first = len(choices) - max(1, round(len(choices) * HELD_OUT_SHARE))
            choices = (choices[first:] if held_out else choices[:first]) or choices
            pictures[name] = choices[turn % len(choices)]
        elif choices is not None:
            pictures[name] = choices
    if (maps := pictures.get("control_image")) is not None and given.get("image") is None:
        named = isinstance(maps, Mapping)
        pictures["control_image"] = {name: cropped(each) for name, each in maps.items()} if named else cropped(maps)
    return pictures
