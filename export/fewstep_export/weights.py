"""A network's weights, read one at a time."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from fewstep.errors import CheckpointError
from fewstep.io.tensor_files import FLOATS, Stored, open_tensors
from fewstep_export.scaled_weights import apply_scales

_MISFIT = "Use the config that was published with these weights; for a single file, name it with --config."


def is_token_table(module: str) -> bool:
    return module.endswith(("token_embedding", "shared", "embed_tokens"))


class Weights:
    def __init__(
        self, component: str, files: Sequence[Path] = (), tensors: Mapping[str, Stored] | None = None, source: str = ""
    ) -> None:
        """`source` names these weights at the start of an error message."""
        self.component, self._source = component, source or f"The {component}"
        self.way_out = _MISFIT  # how a message ends when the weights are not what a graph expects
        self._tensors = dict(tensors or {})
        for path in files:
            shard, metadata = open_tensors(Path(path))
            if twice := shard.keys() & self._tensors.keys():
                raise CheckpointError(f"{min(twice)} is in {path} and in another shard. Download {component} again.")
            self._tensors |= shard
        if files:  # a weight and its scale may lie in different shards
            self._tensors = apply_scales(self._source, self._tensors, metadata)
        self._claimed: set[str] = set()
        self.added_tokens: list[NDArray[Any]] = []  # matrices of rows that follow a text encoder's table of tokens

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def shape(self, name: str) -> tuple[int, ...]:
        return self._tensors[name].shape

    @property
    def layers(self) -> dict[str, tuple[int, ...]]:
        """The modules that have a weight, and its shape."""
        return {
            name.removesuffix(".weight"): tensor.shape
            for name, tensor in self._tensors.items()
            if name.endswith(".weight") and tensor.shape
        }

    def claim(self, name: str, shape: Sequence[int]) -> Callable[[], NDArray[Any]]:
        """Check a weight against the shape that the config implies, and return the function that reads it."""
        if name not in self._tensors:
            raise CheckpointError(f"{self._source} has no weight {name}, which its config needs. {self.way_out}")
        found = self._tensors[name]
        # GGUF drops axes of one, and a 1x1 convolution is a linear layer.
        if [size for size in found.shape if size != 1] != [size for size in shape if size != 1]:
            raise CheckpointError(
                f"{self._source} has {name} in the shape {list(found.shape)}, and its config gives {list(shape)}. "
                f"{self.way_out}"
            )
        if found.dtype not in FLOATS:
            raise CheckpointError(
                f"{self._source} has {name} stored as {found.dtype}; export needs one of "
                f"{', '.join(FLOATS)}. Use the unquantized checkpoint."
            )
        self._claimed.add(name)
        self._tensors[name] = Stored(tuple(shape), found.dtype, lambda: found.read().reshape(shape))
        return lambda: self._tensors[name].read()

    def add(self, tensors: Mapping[str, Stored]) -> None:
        self._tensors |= tensors

    def snapshot(self) -> dict[str, Stored]:
        """Return the weights in a form that `change` leaves alone from here on."""
        return dict(self._tensors)

    def change(self, name: str, edit: Callable[[NDArray[Any]], NDArray[Any]]) -> None:
        """Pass a weight through `edit` whenever it is read, whether or not it has been claimed yet."""
        stored = self._tensors[name]
        self._tensors[name] = Stored(stored.shape, stored.dtype, lambda: edit(stored.read()))

    def rename(self, pattern: str, replacement: str) -> None:
        for name in [name for name in self._tensors if re.fullmatch(pattern, name)]:
            self._tensors[re.sub(pattern, replacement, name)] = self._tensors.pop(name)

    def ignore(self, pattern: str) -> None:
        """Mark weights as known extras that no graph needs."""
        self._claimed |= {name for name in self._tensors if re.fullmatch(pattern, name)}

    def require_all_claimed(self) -> None:
        if unused := sorted(self._tensors.keys() - self._claimed):
            raise CheckpointError(
                f"{self._source} has {len(unused)} weights that its config does not explain, such as {unused[0]}. "
                f"Leaving them out would change the picture. {self.way_out}"
            )
