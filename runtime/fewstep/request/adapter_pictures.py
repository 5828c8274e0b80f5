"""Reading the pictures that ControlNets and an IP-Adapter are given, and bringing them to size."""

from collections.abc import Mapping

import numpy as np
from PIL import Image

from fewstep.errors import RequestError
from fewstep.io.images import Pixels, read_image
from fewstep.manifest import Manifest
from fewstep.manifest.engines import Size
from fewstep.request.canvas import SIDES, checked_side, side_range
from fewstep.request.edit import MAX_STRETCH
from fewstep.request.options import Values

# An IP-Adapter's picture is cropped to this aspect ratio before it is scaled, or a thin one would become huge.
_MAX_ASPECT = 16


def control_pictures(manifest: Manifest, given: Values, sources: Mapping[str, object]) -> Values:
    """Return `control_image` at the size of the result, and that size, which by default is the first picture's."""
    pictures, sides = {}, {name: given[name] for name in SIDES if name in given}
    for controlnet, source in sources.items():
        image = _opaque(controlnet, source)
        sides = dict(zip(SIDES, controlled_size(manifest, image.size, sides), strict=True))
        edited = given.get("image")
        size = edited.array.shape[1::-1] if isinstance(edited, Pixels) else tuple(sides.values())
        _require_proportions(controlnet, image.size, size, manifest.latent.multiple)
        pictures[controlnet] = Pixels.of(np.asarray(image.resize(size, Image.Resampling.LANCZOS)))
    return {"control_image": pictures, **sides}


def controlled_size(manifest: Manifest, own: Size, given: Values) -> Size:
    """Complete the given sides in a control picture's proportions. Its own are rounded down, as in diffusers."""
    sides = {name: checked_side(manifest, name, given[name]) for name in SIDES if name in given}
    factor = next((sides[name] / side for name, side in zip(SIDES, own, strict=True) if name in sides), 1)
    for name, side in zip(SIDES, own, strict=True):
        side, (low, high) = round(side * factor), side_range(manifest, name)
        if not low <= sides.setdefault(name, side - side % manifest.latent.multiple) <= high:
            message = f"control_image gives a {name} of {side}; it must be from {low} to {high}. Give a size that fits."
            raise RequestError(message, param="control_image")
    return sides["width"], sides["height"]


def ip_picture(source: object, side: int) -> Pixels:
    """Scale a picture's shorter side to `side` and keep the middle square, as CLIP's image processor does."""
    image = read_image("ip_adapter_image", source)
    image = _middle(image, _MAX_ASPECT * min(image.size))
    width, height = (int(side * length / min(image.size)) for length in image.size)
    return Pixels.of(np.asarray(_middle(image.resize((width, height), Image.Resampling.BICUBIC), side)))


def _middle(image: Image.Image, most: int) -> Image.Image:
    width, height = (min(side, most) for side in image.size)
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))


def _opaque(controlnet: str, source: object) -> Image.Image:
    image = read_image("control_image", source, background=None)
    if image.mode == "RGBA":
        raise RequestError(
            f"control_image for {controlnet} has transparent pixels, which could stand for black or white. "
            "Lay it over the background that this ControlNet was trained on.",
            param="control_image",
        )
    return image


def _require_proportions(controlnet: str, own: Size, size: Size, multiple: int) -> None:
    width, height = size
    across, down = own[0] * height / own[1], own[1] * width / own[0]
    if min(abs(across - width), abs(down - height)) >= multiple and abs(down / height - 1) > MAX_STRETCH:
        raise RequestError(
            f"control_image for {controlnet} is {own[0]}x{own[1]}, and a picture of {width}x{height} would stretch it. "
            "Crop it to those proportions, or give the picture its own.",
            param="control_image",
        )
