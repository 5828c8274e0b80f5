"""The pictures that an instruction refers to, in models that read them beside the prompt."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from fewstep import checks
from fewstep.errors import RequestError
from fewstep.io.images import Pixels, read_image
from fewstep.manifest import Manifest
from fewstep.manifest.model import References
from fewstep.request.canvas import side_range
from fewstep.request.frames import Frame, LatentFrame
from fewstep.request.options import OptionRecord, Values, option

_PARAM = "reference_images"


def _as_tuple(value: object) -> tuple[object, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def _by_prompt(value: object) -> object:
    """A list holds the references of all prompts, and a list of lists those of each."""
    items = _as_tuple(value)
    nested = items and all(isinstance(item, list | tuple) for item in items)
    return [_as_tuple(item) for item in items] if nested else items


@dataclass(frozen=True, kw_only=True)
class Referencing(OptionRecord):
    also_reads = ("image",)

    reference_images: tuple[Pixels, ...] = option(
        checks.Rule(Any, "pictures", "Sequence[ImageSource]"),
        "Pictures for FLUX.2-klein or Kontext to read. By default, the image.",
        (),
        "--reference",
        lambda pictures: tuple(picture.array.shape for picture in pictures),
        _by_prompt,
        served=False,
    )

    @classmethod
    def resolve(cls, manifest: Manifest, given: Values, defaults: Values) -> Values:
        if sources := given.get(_PARAM):
            pictures = _references(manifest, _PARAM, sources)
        elif manifest.editing.references and "image" in given:
            # A picture that is repainted keeps its size, so that each of its patches lies where the result's does.
            pixels = np.asarray(_read("image", given["image"]))
            margins = [(0, given["height"] - pixels.shape[0]), (0, given["width"] - pixels.shape[1]), (0, 0)]
            pictures = _references(manifest, "image", [Pixels.of(np.pad(pixels, margins, "edge"))])
        else:
            return {}
        height, width = pictures[0].array.shape[:2]
        return {_PARAM: pictures, "width": given.get("width", width), "height": given.get("height", height)}


def image_as_references(manifest: Manifest, given: Values) -> dict[str, Any]:
    """As in diffusers, a model that takes references reads `image` as one, unless a strength or a mask is given.

    If the model takes several, every prompt gets the whole of a list. Otherwise each prompt gets one of it.
    """
    others, references = dict(given), manifest.editing.references
    if not references or "image" not in given or given.get(_PARAM) or given.keys() & {"strength", "mask_image"}:
        return others
    image = others.pop("image")
    if isinstance(image, list) and references.most == 1:
        return others | {_PARAM: [_references(manifest, "image", [one]) for one in image]}
    return others | {_PARAM: _references(manifest, "image", _as_tuple(image))}


def reference_size(references: References, multiple: int, width: int, height: int) -> tuple[int, int]:
    """Return the size at which diffusers reads a picture: scaled, and then cropped to whole patches."""
    width, height = _scaled_size(references, multiple, width, height)
    return width - width % multiple, height - height % multiple


def require_readable(manifest: Manifest, param: str, width: int, height: int) -> None:
    """Refuse a `reference_size` that the VAE does not take."""
    low, high = side_range(manifest, "width")
    if not low <= min(width, height) <= max(width, height) <= high:
        message = f"{param} is read at {width}x{height}; those sides must be from {low} to {high}. Crop or enlarge it."
        raise RequestError(message, param=param)


def _references(manifest: Manifest, param: str, sources: Sequence[object]) -> tuple[Pixels, ...]:
    references, multiple = manifest.editing.references, manifest.latent.multiple
    if references is None:
        raise RequestError(f"{param} is for FLUX.2-klein and Kontext. Give this model an image.", param=param)
    if len(sources) > references.most:
        raise RequestError(
            f"{param} has {len(sources)} pictures, and this model reads {references.most} for a prompt. Give fewer.",
            param=param,
        )
    pictures = tuple(_fitted(param, source, references, multiple) for source in sources)
    sizes = [picture.array.shape[1::-1] for picture in pictures]
    for size in sizes:
        require_readable(manifest, param, *size)
    if sum(map(math.prod, sizes)) > (most := references.most_tokens * multiple**2):
        raise RequestError(f"{param} is over {most:,} pixels, all that this model reads. Give a size.", param=param)
    return pictures


def _read(param: str, source: object) -> Image.Image:
    if isinstance(source, LatentFrame):
        raise RequestError(f"{param} has latents, and this model reads pictures. Give pixels.", param=param)
    return read_image(param, source.on_host() if isinstance(source, Frame) else source)


def _fitted(param: str, source: object, references: References, multiple: int) -> Pixels:
    image = _read(param, source)
    if isinstance(source, Pixels) and image.width % multiple == image.height % multiple == 0:
        return Pixels.of_image(image)  # it was fitted before
    width, height = reference_size(references, multiple, *image.size)
    image = image.resize(_scaled_size(references, multiple, *image.size), Image.Resampling.LANCZOS)
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return Pixels.of_image(image.crop((left, top, left + width, top + height)))


def _scaled_size(references: References, multiple: int, width: int, height: int) -> tuple[int, int]:
    if references.sizes:
        width, height = min(references.sizes, key=lambda size: abs(size[0] / size[1] - width / height))
        return width - width % multiple, height - height % multiple
    scale = min(1, math.sqrt(references.tokens * multiple**2 / (width * height)))
    return int(width * scale) or 1, int(height * scale) or 1
