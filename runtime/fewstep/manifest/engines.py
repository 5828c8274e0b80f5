"""TensorRT engines built from a bundle's graphs."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Literal, Self

import numpy as np

from fewstep.errors import RequestError, invalid
from fewstep.manifest.graphs import File, Graph, Positive, Ranges, Record

LibraryName = Literal["tensorrt", "tensorrt_rtx"]
LIBRARIES: dict[LibraryName, str] = {"tensorrt": "TensorRT", "tensorrt_rtx": "TensorRT-RTX"}

Size = tuple[Positive, Positive]  # width and height in pixels


class SizeRange(Record, frozen=True, order=True):
    """Every size whose width and height lie between those of these two."""

    smallest: Size
    largest: Size

    def __post_init__(self) -> None:
        if self.smallest not in self:
            raise RequestError(f"size is {self}; neither side may shrink. Give the smaller size first.", param="size")

    @classmethod
    def of(cls, size: Size | Self) -> Self:
        return size if isinstance(size, SizeRange) else cls((size[0], size[1]), (size[0], size[1]))

    @classmethod
    def each_of(cls, sizes: Sequence[Size | Self]) -> tuple[Self, ...]:
        """Check the form of a caller's `sizes`."""
        if not all(isinstance(size, SizeRange) or np.shape(size) == (2,) for size in sizes):
            raise invalid("sizes", sizes, "give a list, as in [(1024, 768), SizeRange((512, 512), (1536, 1536))]")
        return tuple(map(cls.of, sizes))

    @property
    def ends(self) -> list[Size]:
        """The smallest and the largest, unless they are the same."""
        return list(dict.fromkeys([self.smallest, self.largest]))

    def __contains__(self, size: Size) -> bool:
        return all(low <= side <= high for low, side, high in zip(self.smallest, size, self.largest, strict=True))

    def __str__(self) -> str:
        return " to ".join(f"{width}x{height}" for width, height in self.ends)


class Target(Record, frozen=True):
    """Where an engine runs. TensorRT-RTX finishes compiling as it loads, so it leaves the last two open."""

    library: LibraryName
    version: str
    capability: int  # 89 for sm89
    gpu: str | None = None
    platform: str | None = None

    @property
    def key(self) -> str:
        """A name for files that hold only for this target."""
        return re.sub(r"[^\w.]+", "-", str(self)).lower()

    def __str__(self) -> str:
        card = f" ({self.gpu}, {self.platform})" if self.gpu else ""
        return f"sm{self.capability}{card} with {LIBRARIES[self.library]} {self.version}"


class Kernels(Record, frozen=True):
    """What one run of an engine launches. The dictionaries count kernels by the precision of their inputs."""

    total: int
    products: dict[str, int]  # matrix products and convolutions
    attention: dict[str, int]  # those that do all of an attention


class Cost(Record, frozen=True):
    """What one of an engine's profiles takes."""

    scratch: int
    kernels: Kernels


class Engine(Record, frozen=True):
    file: File
    graph_digest: str
    target: Target
    sizes: tuple[SizeRange, ...]  # one for each of the first profiles; none if the graph does not see the size
    batch: Positive | None  # None if the graph does not see it
    profiles: tuple[Ranges, ...]  # of the dimensions of the graph's inputs; a VAE's last are for tiles and references
    scratch: int  # bytes of device memory while it runs, beyond its weights
    kernels: Kernels  # of the first profile
    costs: tuple[Cost, ...] = ()  # for each profile; 0.2.0 recorded none

    def __post_init__(self) -> None:
        if len(self.profiles) < max(len(self.sizes), 1) or len(self.costs) not in (0, len(self.profiles)):
            raise ValueError(f"an engine has {len(self.profiles)} profiles, which do not match its sizes or costs")


def parse_gpu(gpu: str) -> int:
    """Return the compute capability that a name such as "sm89" stands for."""
    if not (match := re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)", str(gpu).strip().lower())):
        raise RequestError(
            f"gpu is {gpu!r}; it must be a compute capability, such as sm89 for an L4 or an RTX 4090.", param="gpu"
        )
    return int(match[1] + match[2])


def engines_by_target(engines: Iterable[Engine], graphs: Mapping[str, Graph]) -> dict[Target, dict[str, Engine]]:
    """Return the engines that were built from these graphs, by target and graph name. Some may be missing."""
    found: dict[Target, dict[str, Engine]] = {}
    for engine in engines:
        for name, graph in graphs.items():
            if engine.graph_digest == graph.digest:
                found.setdefault(engine.target, {})[name] = engine
    return found


def covered(engines: Collection[Engine]) -> tuple[list[SizeRange], int]:
    """Return the sizes and the largest batch that all of these engines take."""
    each = [engine.sizes for engine in engines if engine.sizes]
    sizes = in_order(size for sizes in each for size in sizes if all(size in others for others in each))
    return sizes, min((engine.batch for engine in engines if engine.batch), default=1)


def in_order(sizes: Iterable[SizeRange]) -> list[SizeRange]:
    """Return each once, the exact sizes first."""
    return sorted(set(sizes), key=lambda each: (len(each.ends), each))


def format_sizes(sizes: Iterable[SizeRange]) -> str:
    return ", ".join(map(str, sizes))
