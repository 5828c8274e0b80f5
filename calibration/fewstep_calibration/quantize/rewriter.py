"""Writing a graph again with some of its nodes replaced."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from fewstep_calibration.quantize.formats import Floats, widen
from fewstep_calibration.quantize.network import Network, dtype_of, stored
from fewstep_export.graph import FLOAT32, GraphBuilder, Value


class Rescaling(NamedTuple):
    """A change to a weight along its first axis."""

    factor: Floats
    offset: Floats

    def apply(self, weight: NDArray[Any]) -> Floats:
        return (widen(weight).T * self.factor + self.offset).T


Rescalings = Mapping[ir.Value, Rescaling]


class Rewriter(GraphBuilder):
    """With `share_weights`, the new graph points into the old one's weights file, and must add no large weight."""

    def __init__(self, source: Network, rescalings: Rescalings | None = None, *, share_weights: bool = False) -> None:
        super().__init__(source.name, FLOAT32, **source.record.ranges)
        self.source, self.rescalings, self._share_weights = source, rescalings or {}, share_weights
        self._copies = {
            value: self.input(str(value.name), source.record.inputs[str(value.name)].shape, dtype_of(value))
            for value in source.graph.inputs
        }

    def rewrite(
        self,
        replacements: Mapping[ir.Node, Callable[[], Value]],
        on_copied: Callable[[ir.Value], None] = lambda _: None,
    ) -> None:
        for value in self.source.graph.inputs:
            on_copied(value)
        for node in self.source.graph:
            self._copies[node.outputs[0]] = replacements[node]() if node in replacements else self.copy(node)
            on_copied(node.outputs[0])
        for value in self.source.graph.outputs:
            self.output(str(value.name), self.of(value), self.source.record.outputs[str(value.name)].shape)

    def copy(self, node: ir.Node, *inputs: Value, name: str | None = None) -> Value:
        """Repeat a node, on other inputs if any are given."""
        first, *others = inputs or [None if value is None else self.of(value) for value in node.inputs]
        assert first is not None
        attributes: dict[str, Any] = {name: attribute.value for name, attribute in node.attributes.items()}
        dtype = first.dtype if inputs else dtype_of(node.outputs[0])
        return self.op(node.op_type, first, *others, dtype=dtype, name=name or _given_name(node), **attributes)

    def of(self, value: ir.Value) -> Value:
        """Return the new graph's counterpart of a value. A weight is copied only if it is asked for."""
        if value not in self._copies:
            tensor, name, dtype = stored(value), str(value.name), dtype_of(value)
            if value not in self.rescalings and not isinstance(tensor, ir.ExternalTensor):
                copy = self.constant(tensor.numpy(), dtype)
            elif self._share_weights:
                copy = self._initializer(f"{name}/shared", tensor, dtype)
            else:
                copy = self.weight(f"{name}/copy", tensor.shape.numpy(), lambda: self.read(value), dtype)
            self._copies[value] = copy
        return self._copies[value]

    def read(self, value: ir.Value) -> NDArray[Any]:
        weight = self.source.read(value)
        return self.rescalings[value].apply(weight) if value in self.rescalings else weight

    def path_in(self, folder: Path) -> Path:
        return folder / f"{re.sub(r'[^A-Za-z0-9_]', '_', self.name)}.onnx"  # the name comes from a manifest

    def weight_from(self, name: str, array: NDArray[Any], dtype: np.dtype[Any]) -> Value:
        """Add a weight whose values are already in memory."""
        return self.weight(name, array.shape, lambda: array, dtype)


def _given_name(node: ir.Node) -> str | None:
    """Layers keep their names. Numbered nodes are numbered again."""
    return None if str(node.name).rpartition("/")[2].removeprefix(f"{node.op_type}_").isdigit() else node.name
