"""Pictures and masks as people have them, read as plain pixels."""

import io
import os
from contextlib import ExitStack, suppress
from typing import IO, Any, Protocol, Self, cast

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from fewstep.errors import RequestError, brief
from fewstep.io.arrays import Array
from fewstep.io.files import user_path

MAX_PIXELS = 64 * 1024 * 1024
FORMATS = ("PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF", "AVIF")
_MAX_PATH = 4096
# Pillow's mode for each colour space that an ICC profile may name, besides RGB.
_OTHER_SPACES = {b"GRAY": "L", b"CMYK": "CMYK"}
# What each EXIF orientation asks for. Pillow's own function also rewrites the other tags, and fails on odd ones.
_ORIENTATIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Pixels(Array):
    """A picture that has been read: grey, RGB or RGBA."""

    @classmethod
    def of_image(cls, image: Image.Image) -> Self:
        return cls.of(np.asarray(image))._holding(_profile=image.info.get("icc_profile"))

    @property
    def image(self) -> Image.Image:
        return self.with_profile(Image.fromarray(self.array))

    def with_profile(self, image: Image.Image) -> Image.Image:
        """Give an image this picture's colour profile, which says what its numbers mean."""
        if profile := vars(self).get("_profile"):
            image.info["icc_profile"] = profile
        return image


class SupportsDLPack(Protocol):
    def __dlpack_device__(self) -> tuple[int, int]: ...


ImageSource = Image.Image | NDArray[Any] | str | os.PathLike[str] | IO[bytes] | Array | SupportsDLPack


def read_image(name: str, source: object, background: str | None = "white") -> Image.Image:
    """Return a picture upright and in 8-bit RGB. With no `background` to lay it over, it is RGBA if it needs to be."""
    source, param = source.image if isinstance(source, Pixels) else source, name
    if isinstance(source, str | os.PathLike):
        name = f"{name} ({os.fspath(source)[:_MAX_PATH]!r})"
    try:
        with ExitStack() as stack:
            if isinstance(source, str | os.PathLike):
                # Given a path, Pillow maps a grey TIFF into memory, and then scrambles one that is rotated.
                source = stack.enter_context(user_path(source).open("rb"))
            if hasattr(source, "__dlpack__"):
                source = _from_array(name, source if isinstance(source, np.ndarray) else _on_host(name, source))
            elif hasattr(source, "read"):
                source = stack.enter_context(Image.open(cast(IO[bytes], source), formats=FORMATS))
            if not isinstance(source, Image.Image):
                raise RequestError(f"{name} is {brief(source)}; it must be one PIL image, array, path or binary file.")
            image = _normalized(name, source)
            return flattened(image, background) if background else image
    except RequestError as error:
        error.param = param
        raise
    except Exception as error:  # Pillow's decoders share no narrower base
        reason = getattr(error, "strerror", None) or str(error).rstrip(".")
        reason = "its format is not known" if isinstance(error, UnidentifiedImageError) else reason
        message = f"{name} cannot be read: {reason}. Give a whole file of {', '.join(FORMATS)}."
        raise RequestError(message, param=param) from error


def flattened(image: Image.Image, background: str) -> Image.Image:
    if image.mode != "RGBA":
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, background), image).convert("RGB")


def _on_host(name: str, tensor: Any) -> NDArray[Any]:
    try:
        return np.from_dlpack(tensor)
    except (BufferError, RuntimeError) as error:
        raise RequestError(f"{name} cannot be read: {error}. Give it as uint8, in the host's memory.") from error


def _from_array(name: str, array: NDArray[Any]) -> Image.Image:
    array = array[..., 0] if array.shape[2:] == (1,) else array
    if array.ndim < 2 or array.shape[2:] not in ((), (2,), (3,), (4,)):
        raise RequestError(f"{name} cannot be read: its shape {array.shape} is not rows, columns and 1 to 4 channels.")
    if array.dtype.kind == "f":
        if not ((array >= 0) & (array <= 1)).all():
            raise RequestError(f"{name} has floating-point pixels, which must lie between 0 and 1. Scale them.")
        array = (array * 255).round().astype(np.uint8)
    elif array.dtype.kind == "u" and array.dtype.itemsize == 2:
        if 0 < array.max(initial=0) < 256:
            raise RequestError(f"{name} has 16-bit pixels that are all below 256, which is black. Give 8-bit ones.")
        array = (array / 257).round().astype(np.uint8)
    elif array.dtype not in (np.uint8, np.bool_):
        raise RequestError(f"{name} has {array.dtype} pixels; they must be uint8, uint16, or floats from 0 to 1.")
    return Image.fromarray(array)


def _normalized(name: str, image: Image.Image) -> Image.Image:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise RequestError(f"{name} is {image.width}x{image.height}; it must have 1 to {MAX_PIXELS:,} pixels.")
    image.load()  # which rotates a TIFF, and drops its tag
    profile = image.info.get("icc_profile") or b""
    with suppress(SyntaxError):  # viewers, too, show a picture whose EXIF is damaged as it is stored
        if (turn := _ORIENTATIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1))) is not None:
            image = image.transpose(turn)
    if image.mode == "F":
        image = _from_array(name, np.asarray(image))
    elif image.mode.startswith("I"):  # Pillow would clip these at 255, not scale them
        levels, clear = np.asarray(image).clip(0, 65535).astype(np.uint16), image.info.get("transparency")
        image = _from_array(name, levels)
        if clear is not None:
            image.putalpha(Image.fromarray(levels != clear))
    plain = image.convert("RGBA" if image.has_transparency_data else "RGB")
    if plain.mode == "RGBA" and plain.getchannel("A").getextrema()[0] == 255:
        plain = plain.convert("RGB")
    space = profile[16:20]
    if space in _OTHER_SPACES:
        plain = _in_srgb(image.convert(_OTHER_SPACES[space]), profile, like=plain)
    plain.info = {"icc_profile": profile} if space == b"RGB " else {}  # with its EXIF, it would be rotated again
    return plain


def _in_srgb(image: Image.Image, profile: bytes, like: Image.Image) -> Image.Image:
    """A grey or CMYK profile cannot stay with an RGB result, so it is applied. Viewers skip a damaged one too."""
    from PIL import ImageCms

    try:
        converted = ImageCms.profileToProfile(
            image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
        )
    except ImageCms.PyCMSError:
        return like
    assert converted is not None
    if like.mode == "RGBA":
        converted.putalpha(like.getchannel("A"))
    return converted
