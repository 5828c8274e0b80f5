"""The pictures that a request brings, as the pipeline takes them."""

import base64
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, cast

from PIL import Image

from fewstep.errors import brief
from fewstep.manifest.adapters import CONTROLNET_NAME, MAX_CONTROLS
from fewstep.request.keywords import Options
from fewstep.server.errors import ApiError, invalid

MAX_UPLOAD_PIXELS = 4096 * 4096
# Resizing takes memory by the longer side too: a gigabyte, for a single row of that many pixels.
MAX_UPLOAD_SIDE = 16_384
# OpenAI's formats. Each further decoder is more native code for strangers to reach.
FORMATS = ("PNG", "JPEG", "WEBP")
EDIT_FILES = ("image", "mask")
MAX_FILES = len(EDIT_FILES) + 1 + MAX_CONTROLS
DATA_URL = '{"image_url": "data:image/png;base64,..."}'
_CONTROL = re.compile(rf"control_image(?:\[({CONTROLNET_NAME})])?")
_OPAQUE_MASK = "mask has no transparent pixels; give a PNG whose alpha is 0 where to repaint."

# By their names in a form. An edit's further pictures are image[1], image[2] and so on.
Files = Mapping[str, IO[bytes]]


def is_file_field(name: str) -> bool:
    return name in (*EDIT_FILES, "ip_adapter_image") or bool(_CONTROL.fullmatch(name))


def image_name(index: int) -> str:
    return f"image[{index}]" if index else "image"


def images_in[T](values: Mapping[str, T]) -> list[T]:
    return [value for name, value in values.items() if name.startswith("image")]


def take_files(fields: dict[str, object]) -> Iterator[tuple[str, bytes]]:
    """Take the pictures out of a JSON request's fields, and yield each under its name in a form."""
    images, controls = fields.pop("images", None), fields.pop("control_image", None)
    if images is not None and not (isinstance(images, list) and images):
        raise invalid("images", f"images is {brief(images)}; it must be a list of pictures, as in [{DATA_URL}].")
    if images and len(images) > MAX_FILES:
        raise invalid("images", f"images has {len(images):,} pictures, more than any model reads. Give fewer.")
    references = {
        **{image_name(index): image for index, image in enumerate(images or ())},
        **{name: fields.pop(name, None) for name in ("mask", "ip_adapter_image")},
    }
    if isinstance(controls, dict) and not isinstance(controls.get("image_url"), str):
        if len(controls) > MAX_CONTROLS or not all(re.fullmatch(CONTROLNET_NAME, name) for name in controls):
            rule = f"it takes up to {MAX_CONTROLS} of the ControlNets that GET /v1/models lists"
            raise invalid("control_image", f"control_image has {brief(list(controls))}; {rule}.")
        references |= {f"control_image[{name}]": reference for name, reference in controls.items()}
    else:
        references["control_image"] = controls
    for name, reference in references.items():
        if reference is not None:
            yield name, from_data_url("images" if name.startswith("image") else name, reference)


def from_data_url(param: str, reference: object) -> bytes:
    match reference:
        case {"image_url": str(url)} if start := re.match(r"data:[^,]{0,100};base64,", url, re.IGNORECASE):
            try:
                # The `base64` command breaks its output into lines.
                return base64.b64decode(url[start.end() :].encode().translate(None, b"\r\n"), validate=True)
            except ValueError as error:
                raise invalid(param, f"{param} is not valid base64 ({error}). Encode the whole file again.") from None
    raise invalid(param, f"{param} has {brief(reference)}; the server fetches and stores no files. Give {DATA_URL}.")


def by_option[T](values: Mapping[str, T]) -> dict[str, object]:
    """Arrange a value for each file as the pipeline's keywords."""
    named = {match[1]: value for name, value in values.items() if (match := _CONTROL.fullmatch(name)) and match[1]}
    if named and "control_image" in values:
        raise invalid("control_image", "control_image has a picture with no name beside others. Name each.")
    others = {name.replace("mask", "mask_image"): value for name, value in values.items() if "[" not in name}
    several = {"image": images} if len(images := images_in(values)) > 1 else {}
    return {**others, **several, **({"control_image": named} if named else {})}


def upload_sizes(files: Files) -> dict[str, tuple[int, int]]:
    """Return the size of each file from its header alone, and refuse one that the header rules out."""
    if "mask" in files and "image" not in files:
        raise invalid("image", "There is a mask and no image; give the picture to edit as image.")
    sizes = {}
    for name, file in files.items():
        with _opened(name, file) as image:
            sizes[name] = image.size
            if name == "mask" and not image.has_transparency_data:
                raise invalid("mask", _OPAQUE_MASK)
    return sizes


def picture_options(files: Files) -> Options:
    """Decode the files."""
    images = {name: _decoded(name, file) for name, file in files.items()}
    if "mask" in images:
        images["mask"] = _repainted(images["mask"])
    return cast(Options, by_option(images))


def _decoded(name: str, file: IO[bytes]) -> Image.Image:
    with _opened(name, file) as image:
        image.load()
    return image


@contextmanager
def _opened(name: str, file: IO[bytes]) -> Iterator[Image.Image]:
    limit = f"it may have at most {MAX_UPLOAD_PIXELS:,} pixels, and {MAX_UPLOAD_SIDE:,} on a side. Scale it down."
    try:
        image = Image.open(file, formats=FORMATS)
        if image.width * image.height > MAX_UPLOAD_PIXELS or max(image.size) > MAX_UPLOAD_SIDE:
            raise invalid(name, f"{name} is {image.width}x{image.height}; {limit}")
        yield image
    except ApiError:
        raise
    except Image.DecompressionBombError:
        raise invalid(name, f"{name} is too large; {limit}") from None
    except Exception:  # Pillow's decoders share no narrower base
        raise invalid(name, f"{name} cannot be read; give a whole PNG, JPEG or WebP file.") from None


def _repainted(mask: Image.Image) -> Image.Image:
    """Return white where the mask is transparent. Its EXIF stays with it, for the pipeline to turn it upright."""
    repainted = mask.convert("RGBA").getchannel("A").point(lambda alpha: 255 * (alpha == 0))
    if not repainted.getbbox():
        raise invalid("mask", _OPAQUE_MASK)
    return repainted
