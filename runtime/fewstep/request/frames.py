"""Pictures and latents that are given as a batch in one array, which may be on the GPU."""

import secrets
from dataclasses import dataclass
from typing import Any

import numpy as np

from fewstep.backends.base import DLPACK_CUDA, DLPackArray
from fewstep.errors import RequestError
from fewstep.io.arrays import Array


@dataclass(frozen=True)
class Frame(Array):
    """One picture of a uint8 batch. It is read only when it runs, so `digest` is a random id of the batch."""

    row: int

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape[-3:])

    def on_host(self) -> Any:
        if self.array.__dlpack_device__()[0] == DLPACK_CUDA:
            raise RequestError(
                "image is on the GPU, where it is not resized, padded, masked or read as a reference. Copy it to the "
                "host, or for an edit give it at the size of the result, in whole patches and with no mask.",
                param="image",
            )
        return np.from_dlpack(self.array).reshape(-1, *self.shape)[self.row]


class LatentFrame(Frame):
    """One picture of a batch of float32 latents."""


def as_frames(value: object) -> object:
    """Split a batch into its pictures. numpy's pixels are left to be read as any other picture is."""
    if isinstance(value, list | tuple):
        return [as_frames(item) if isinstance(item, DLPackArray) else item for item in value]
    if not isinstance(value, DLPackArray):
        return value
    shape, dtype = tuple(value.shape), str(value.dtype).removeprefix("torch.")
    floats = "float" in dtype if isinstance(value, np.ndarray) else dtype == "float32"
    kind: type[Frame]
    if len(shape) == 4 and shape[3] != 3 and floats:
        kind, value = LatentFrame, value.astype(np.float32) if isinstance(value, np.ndarray) else value
    elif isinstance(value, np.ndarray):
        return (value[0] if len(value) == 1 else list(value)) if len(shape) == 4 else value
    elif len(shape) in (3, 4) and shape[-1] == 3 and dtype == "uint8":
        kind = Frame
    else:
        raise RequestError(
            f"image is {dtype} of shape {shape}; give uint8 pixels as (pictures, height, width, 3), "
            "or float32 latents as (pictures, channels, height, width).",
            param="image",
        )
    token = secrets.token_hex(8)
    frames = [kind(token, row)._holding(_array=value) for row in range(shape[0] if len(shape) == 4 else 1)]
    return frames[0] if len(frames) == 1 else frames
