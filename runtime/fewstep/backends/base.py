"""What a back end is: it loads graphs, runs them on device tensors, and copies in and out."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from numpy.typing import NDArray

from fewstep.manifest.graphs import Graph, Ranges


class Tensor(Protocol):
    """An immutable array on a device, freed with its last reference."""

    @property
    def shape(self) -> tuple[int, ...]: ...


class Program(Protocol):
    """A loaded graph."""

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Queue the graph. Its outputs belong to the caller: no later run changes them."""

    def close(self) -> None: ...


class Backend(ABC):
    """One thread at a time uses a back end, though not always the same one."""

    name: str
    device: str  # "cpu" or "cuda:N"

    @abstractmethod
    def load(self, graph: Graph) -> Program: ...

    @abstractmethod
    def upload(self, array: NDArray[Any]) -> Any: ...

    @abstractmethod
    def download(self, tensor: Any) -> NDArray[Any]:
        """Wait for a tensor and return it. The array may be read-only."""

    @abstractmethod
    def concat(self, tensors: Sequence[Any]) -> Any:
        """Join tensors along their first axis."""

    @abstractmethod
    def rows(self, tensor: Any, start: int, stop: int) -> Any:
        """Slice a tensor along its first axis."""

    def shape_ranges(self, graph: Graph) -> Sequence[Ranges]:
        """Return the shapes at which this back end can run a graph: any that fit one of these."""
        return [graph.ranges]

    def peak_memory(self) -> int | None:
        """Return the most GPU memory that has been in use, in bytes, where the back end can tell."""
        return None

    def close(self) -> None:  # noqa: B027
        """Free what the back end holds beyond its programs."""
