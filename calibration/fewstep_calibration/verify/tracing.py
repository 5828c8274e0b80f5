"""Each network's own error: it is given the inputs that the baseline's had, all along one picture."""

import math
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewstep.backends.base import Backend, Tensor
from fewstep.metrics import relative_error
from fewstep.stages.executor import RunGraph, Tensors

# By network, the outputs of each of its runs.
Trace = dict[str, list[dict[str, NDArray[Any]]]]


class Recording:
    """A hook that keeps the outputs of every run of every graph."""

    def __init__(self, backend: Backend, once: Collection[str] = ()) -> None:
        """Of the networks in `once`, whose outputs are large, only the first run is kept."""
        self._backend, self._once = backend, once
        self.trace: Trace = defaultdict(list)

    def __call__(self, name: str, inputs: Tensors, run: RunGraph) -> dict[str, Tensor]:
        outputs = run(inputs)
        if not (name in self._once and name in self.trace):
            self.trace[name].append({key: np.array(self._backend.download(tensor)) for key, tensor in outputs.items()})
        return outputs


class Following:
    """A hook that compares each output with the trace's, and passes the trace's on, so that errors do not add up."""

    def __init__(self, backend: Backend, trace: Trace, own: Collection[str]) -> None:
        """The networks in `own` pass on their own outputs, which count as part of the next network's work."""
        self._backend, self._own = backend, own
        self._expected = {name: iter(runs) for name, runs in trace.items()}
        self.errors: dict[str, float] = {}  # the largest of each network's

    def __call__(self, name: str, inputs: Tensors, run: RunGraph) -> dict[str, Tensor]:
        outputs = run(inputs)
        if name in self._own or (expected := next(self._expected[name], None)) is None:
            return outputs
        errors = [error_of(self._backend.download(outputs[key]), expected[key]) for key in outputs if key != "checksum"]
        self.errors[name] = max([self.errors.get(name, 0.0), *errors])
        return {key: self._backend.upload(array) for key, array in expected.items()}


def error_of(array: NDArray[Any], expected: NDArray[Any]) -> float:
    error = relative_error(array, expected)
    return math.inf if math.isnan(error) else error
