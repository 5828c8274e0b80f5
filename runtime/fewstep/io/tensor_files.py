"""Safetensors files, whose tensors are read one at a time."""

import json
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from fewstep.errors import CheckpointError
from fewstep.io.dtypes import dtype_named

FLOATS = {
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
}
NUMBERS = FLOATS | {"U8": "uint8", "I8": "int8", "I32": "int32", "I64": "int64"}
PICKLES = (".ckpt", ".pt", ".pth", ".bin")
_LFS_POINTER = b"version https://git-lfs"
_GGUF = b"GGUF"


class Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: str  # as safetensors names it
    read: Callable[[], NDArray[Any]]  # only for the types in NUMBERS
    # Where it is set, this reads a range of the first axis and nothing else.
    read_rows: Callable[[range], NDArray[Any]] | None = None

    @classmethod
    def by_rows(cls, shape: tuple[int, ...], dtype: str, read_rows: Callable[[range], NDArray[Any]]) -> "Stored":
        return cls(shape, dtype, lambda: read_rows(range(shape[0] if shape else 1)).reshape(shape), read_rows)

    def rows(self, rows: range) -> NDArray[Any]:
        return self.read_rows(rows) if self.read_rows else np.atleast_1d(self.read())[rows.start : rows.stop]


class TensorFile(NamedTuple):
    tensors: dict[str, Stored]
    metadata: dict[str, str]


def is_gguf(path: Path) -> bool:
    return _starts_with(path, _GGUF)


def _starts_with(path: Path, signature: bytes) -> bool:
    try:
        with path.open("rb") as stream:
            return stream.read(len(signature)) == signature
    except OSError as error:
        raise CheckpointError(
            f"{path} cannot be read: {error.strerror}. Check the path and its permissions."
        ) from error


def open_tensors(path: Path) -> TensorFile:
    if path.suffix.lower() in PICKLES:
        raise CheckpointError(f"{path} is a pickle, which can run code, so it is not opened. Use a .safetensors file.")
    if _starts_with(path, _LFS_POINTER):
        raise CheckpointError(f"{path} is only Git's pointer to the weights. Run `git lfs pull` in its folder.")
    if is_gguf(path):
        raise CheckpointError(f"{path} is a GGUF file, and only models are read from those. Use a .safetensors file.")
    try:
        metadata = safe_open(path, "numpy").metadata() or {}
    except (SafetensorError, OSError) as error:
        fault = "is not a GGUF file" if path.suffix == ".gguf" else f"cannot be read as safetensors: {error}"
        raise CheckpointError(f"{path} {fault}. Download it again.") from error
    # The library has checked the header, but cannot hand 8-bit floats to numpy.
    with path.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        start = stream.tell()
    tensors = {}
    for name, entry in header.items():
        if name != "__metadata__":
            shape, dtype, offset = tuple(entry["shape"]), entry["dtype"], start + entry["data_offsets"][0]
            tensors[name] = stored_at(path, offset, shape, dtype)
    return TensorFile(tensors, metadata)


def stored_at(path: Path, offset: int, shape: tuple[int, ...], dtype: str) -> Stored:
    return Stored.by_rows(shape, dtype, partial(_read_rows, path, offset, shape[1:], dtype))


def _read_rows(path: Path, offset: int, row_shape: tuple[int, ...], dtype: str, rows: range) -> NDArray[Any]:
    kind, row = dtype_named(NUMBERS[dtype]), math.prod(row_shape)
    array = np.fromfile(path, kind, len(rows) * row, offset=offset + rows.start * row * kind.itemsize)
    array = array.reshape(len(rows), *row_shape)
    if dtype.startswith("F8"):  # a table of all 256 values is five times as quick as a cast
        return np.arange(256, dtype=np.uint8).view(kind).astype(np.float16)[array.view(np.uint8)]
    return array
