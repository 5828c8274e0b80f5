"""The options of a request that starts from a picture."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from PIL import Image

from fewstep import checks
from fewstep.errors import RequestError, invalid
from fewstep.io.images import Pixels, read_image
from fewstep.manifest import Manifest
from fewstep.manifest.engines import Size
from fewstep.request.canvas import SIDES, side_range
from fewstep.request.frames import Frame, LatentFrame, as_frames
from fewstep.request.masks import MASK_AREAS, mask_pixels
from fewstep.request.options import OptionRecord, Values, any_value, as_list, option, same_presence

# A size that was rounded to whole patches may differ from the image's proportions by this much, which no one sees.
MAX_STRETCH = 0.01
_PICTURE = checks.Rule(Any, "a picture", "ImageSource")


def _same_form(image: Pixels | Frame | None) -> Hashable:
    return type(image).__name__, image.shape if isinstance(image, Frame) else None


@dataclass(frozen=True, kw_only=True)
class Edit(OptionRecord):
    # At the size of the result. Width and height round that up to whole patches.
    image: Pixels | Frame | None = option(
        _PICTURE, "A picture to edit. In Python, also latents.", None, "--image", _same_form, as_frames, served=False
    )
    mask_image: Pixels | None = option(
        _PICTURE,
        "White where the image is repainted. The rest stays as it is.",
        None,
        "--mask",
        same_presence,
        split=as_list,
        served=False,
    )
    mask_area: str | None = option(
        checks.TEXT,
        "Which part of a mask that has transparency is repainted: white or transparent.",
        None,
        "--mask-area",
        any_value,
        served=False,
    )
    strength: float | None = option(
        checks.real(0, 1), "How much of the image is replaced by noise.", None, "--strength", any_value, any_plan=True
    )

    @property
    def transparent(self) -> bool:
        """Whether the result will have transparency, which a JPEG cannot hold."""
        if not isinstance(self.image, Pixels) or self.image.array.shape[2] != 4:
            return False
        clear = self.image.array[..., 3] < 255
        return bool((clear & (self.mask_image.array == 0) if self.mask_image else clear).any())

    @classmethod
    def resolve(cls, manifest: Manifest, given: Values, defaults: Values) -> Values:
        if "image" not in given:
            for name in given.keys() & cls.options():
                message = f"{name} is for editing, and there is no image to edit. Give one, or leave this out."
                raise RequestError(message, param=name)
            return {}
        masked, area = "mask_image" in given, given.get("mask_area")
        if area is not None and not masked:
            raise invalid("mask_area", area, "there is no mask. Give one, or leave this out")
        if area is not None:
            checks.choice("mask_area", area, MASK_AREAS)
        if masked and manifest.inpaints and isinstance(given["image"], LatentFrame):
            raise RequestError(
                "image is latents, and this network erases the mask from pixels. Give those.", param="image"
            )
        image, own_size, size = _image(manifest, given)
        return {
            "strength": given.get(
                "strength", manifest.editing.masked_strength if masked else manifest.editing.strength
            ),
            "width": _padded(manifest, "width", size[0]),
            "height": _padded(manifest, "height", size[1]),
            "image": image,
            "mask_image": mask_pixels(given["mask_image"], area, own_size, size) if masked else None,
            "mask_area": None,  # the mask is now white on black
        }


def _image(manifest: Manifest, given: Values) -> tuple[Pixels | Frame, Size, Size]:
    """Return the image as the settings hold it, the size that it was given at, and the size of the result."""
    source, latent = given["image"], manifest.latent
    if isinstance(source, Frame):
        shape, is_latents = source.shape, isinstance(source, LatentFrame)
        size = (shape[2] * latent.scale, shape[1] * latent.scale) if is_latents else (shape[1], shape[0])
        fits = all(
            given.get(name, side) == side and not side % latent.multiple for name, side in zip(SIDES, size, strict=True)
        )
        if is_latents and not (fits and shape[0] == latent.channels):
            raise RequestError(
                f"image has latents of shape {shape}, which are never resized. This model takes {latent.channels} "
                f"channels, and sides that are multiples of {latent.patch}; leave the size out.",
                param="image",
            )
        if is_latents or (fits and "mask_image" not in given):
            return source, size, size
        source = source.on_host()
    image = read_image("image", source, background=None)
    size = _size(manifest, image, given)
    return Pixels.of_image(image.resize(size, Image.Resampling.LANCZOS)), image.size, size


def _size(manifest: Manifest, image: Image.Image, given: Values) -> Size:
    """Return the size of the result, which has the image's proportions."""
    own = dict(zip(SIDES, image.size, strict=True))
    sides = {
        name: checks.integer(name, given[name], 1, side_range(manifest, name)[1]) for name in SIDES if name in given
    }
    # Settings that are given back hold the image at its own size, beside the padded sides.
    padding = range(manifest.latent.multiple)
    if not sides or (isinstance(given["image"], Pixels) and all(sides[name] - own[name] in padding for name in sides)):
        return image.size
    fitting = [[max(1, round(side * sides[name] / own[name])) for side in image.size] for name in sides]
    width, height = (sides.get(name, side) for name, side in zip(SIDES, fitting[0], strict=True))
    if [width, height] not in fitting and abs(width * image.height / (height * image.width) - 1) > MAX_STRETCH:
        others = " or ".join(f"{across}x{down}" for across, down in fitting)
        raise RequestError(
            f"size is {width}x{height}, which would stretch an image of {image.width}x{image.height}. "
            f"Give {others}, or crop the image first.",
            param="size",
        )
    return width, height


def _padded(manifest: Manifest, name: str, side: int) -> int:
    low, high = side_range(manifest, name)
    padded = side + -side % manifest.latent.multiple
    if not low <= padded <= high:
        raise RequestError(
            f"The image's {name} comes to {side}; it must be from {low} to {high}. Give a size to resize it.",
            param="image",
        )
    return padded
