"""A bundle's graphs on a back end: loading them, running them, and watching them run."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewstep.backends.base import Backend, Program, Tensor
from fewstep.errors import NonFiniteError
from fewstep.manifest import Graph

Tensors = Mapping[str, Tensor]
# A network's name, and the sum of its output's magnitudes, which is finite only if they all are.
Checksum = tuple[str, Tensor]
RunGraph = Callable[[Tensors], dict[str, Tensor]]
# Stands in for each run of a graph. It is given the graph's name, its inputs and the function that really runs it.
Hook = Callable[[str, Tensors, RunGraph], dict[str, Tensor]]


class Executor:
    def __init__(self, backend: Backend, graphs: Mapping[str, Graph], *, low_memory: bool = False) -> None:
        self.backend, self.graphs, self.low_memory = backend, graphs, low_memory
        self.loaded: dict[str, Program] = {}
        self.together: Collection[str] = ()  # graphs that all run at every step, so low-memory mode holds them all
        self.unchecked: list[Checksum] = []  # those of the batch that is on the device
        self._hook: Hook | None = None

    def program(self, name: str) -> Program:
        """Load a graph if need be. In low-memory mode it first unloads the others that have weights."""
        if name not in self.loaded:
            if self.low_memory and self.graphs[name].weights:
                self.require_finite()  # waits until their work is done, and their memory free
                needed = self.together if name in self.together else ()
                self.unload([other for other in self.loaded if self.graphs[other].weights and other not in needed])
            self.loaded[name] = self.backend.load(self.graphs[name])
        return self.loaded[name]

    def run(self, name: str, inputs: Tensors) -> dict[str, Tensor]:
        if self._hook:
            return self._hook(name, inputs, lambda inputs: self.program(name).run(inputs))
        return self.program(name).run(inputs)

    @contextmanager
    def hooked(self, hook: Hook) -> Iterator[None]:
        """Send every run through `hook`, which may watch it or change its inputs and outputs."""
        earlier, self._hook = self._hook, hook
        try:
            yield
        finally:
            self._hook = earlier

    def unload(self, names: Iterable[str]) -> None:
        for name in list(names):
            self.loaded.pop(name).close()

    def close(self) -> None:
        self.unload(self.loaded)
        self.backend.close()

    def download(self, tensor: Tensor) -> NDArray[Any]:
        """Return a result, once all that led to it has been found finite."""
        self.require_finite()
        return self.backend.download(tensor)

    def expect_finite(self, checksums: Iterable[Checksum]) -> None:
        """Leave these for `require_finite`, since reading them would stall a GPU. The CPU loses nothing by it."""
        self.unchecked += checksums
        if self.backend.device == "cpu":
            self.require_finite()

    def require_finite(self, checksums: Iterable[Checksum] = ()) -> None:
        """Read the unchecked checksums and then these, and raise for the first network whose own is not finite."""
        due = [*self.unchecked, *checksums]
        self.unchecked.clear()
        for name, checksum in due:
            if not np.isfinite(self.backend.download(checksum)).all():
                raise NonFiniteError(
                    f"The {name} network produced NaN or infinity, so there is no picture. If the settings are "
                    "ordinary, the model needs more range: export it with `--precision bf16` or `fp32`."
                )
