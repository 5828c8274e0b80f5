"""A network's weights, read from safetensors files one at a time."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches numpy bfloat16)
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from fewstep.errors import CheckpointError

_FLOATS = ("F16", "BF16", "F32", "F64")


class Weights:
    def __init__(self, source: str, files: Sequence[Path]) -> None:
        self._source = source
        self._files: dict[str, Any] = {}
        self._claimed: set[str] = set()
        for path in files:
            try:
                file = safe_open(path, "numpy")
            except (SafetensorError, OSError) as error:
                raise CheckpointError(f"{path} cannot be read: {error}. Download it again.") from error
            self._files |= dict.fromkeys(file.keys(), file)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def claim(self, name: str, shape: Sequence[int]) -> Callable[[], NDArray[Any]]:
        """Check a weight against the shape that the config implies, and return the function that reads it."""
        if name not in self._files:
            raise CheckpointError(f"{self._source} has no weight {name}, which its config needs. Download it again.")
        file = self._files[name]
        found = file.get_slice(name)
        if list(found.get_shape()) != list(shape):
            raise CheckpointError(
                f"{name} in {self._source} has shape {found.get_shape()}, and its config gives {list(shape)}. "
                "Use the config that was published with these weights."
            )
        if found.get_dtype() not in _FLOATS:
            raise CheckpointError(
                f"{name} in {self._source} is stored as {found.get_dtype()}; export needs one of "
                f"{', '.join(_FLOATS)}. Use the unquantized checkpoint."
            )
        self._claimed.add(name)
        return lambda: file.get_tensor(name)

    def ignore(self, pattern: str) -> None:
        """Mark weights as known extras that no graph needs."""
        self._claimed |= {name for name in self._files if re.fullmatch(pattern, name)}

    def require_all_claimed(self) -> None:
        if unused := sorted(self._files.keys() - self._claimed):
            raise CheckpointError(
                f"{self._source} has {len(unused)} weights that its config does not explain, such as {unused[0]}. "
                "Leaving them out would change the picture. Use the config that was published with these weights."
            )
