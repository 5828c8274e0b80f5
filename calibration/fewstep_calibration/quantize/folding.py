"""Moving a scheme's smoothing and centring into the weights that make the activation, where they cost nothing."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from fewstep_calibration.quantize.network import Layer, Network, Site, operands, stored
from fewstep_calibration.quantize.rewriter import Rescaling
from fewstep_calibration.quantize.schemes import Scheme


class _Edit(NamedTuple):
    """Entries of a weight, from `start` along its first axis, that are scaled. The offset is added if `shifts`."""

    weight: ir.Value
    start: int
    shifts: bool


class Folding:
    """Collects changes to the weights of the denoiser, and of the conditioning graph that feeds it."""

    def __init__(self, conditioning: Network) -> None:
        self._fed = {value.name: value for value in conditioning.graph.outputs}
        self.rescalings: dict[ir.Value, Rescaling] = {}

    def fold(self, site: Site, scheme: Scheme) -> bool:
        """Make the site's input arrive transformed, if no other node would see the change."""
        if scheme.smoothing is None and not scheme.centred:
            return True
        readers = {layer.node for layer in site.layers}
        edits = self._edits(site.input, readers, site.channels, scheme.centred) if site.linear else None
        factor = np.ones_like(scheme.mean) if scheme.smoothing is None else 1 / scheme.smoothing
        for weight, start, shifts in edits or []:
            size, part = stored(weight).shape.numpy()[0], slice(start, start + site.channels)
            rescaling = self.rescalings.setdefault(weight, Rescaling(np.ones(size, "f"), np.zeros(size, "f")))
            rescaling.factor[part], rescaling.offset[part] = factor, -scheme.mean * factor if shifts else 0
        return edits is not None

    def _edits(self, value: ir.Value, readers: set[ir.Node], channels: int, shifts: bool) -> list[_Edit] | None:
        """Return the edits that scale the last axis of a value, and shift it if asked."""
        node = value.producer()
        if node is None or value.is_graph_output() or _readers(value) != readers:
            return None
        inputs = operands(node)

        def through(index: int, shifts: bool) -> list[_Edit] | None:
            return self._edits(inputs[index], {node}, channels, shifts)

        match node.op_type:
            case "Reshape" if _last_item(inputs[1]) == channels:
                return through(0, shifts)
            case "Cast":
                return through(0, shifts)
            case "Add" if inputs[0] is not inputs[1]:
                first, second = through(0, False), through(1, shifts)
                return first + second if first and second else None
            case "Mul" if not shifts and inputs[0] is not inputs[1]:
                return through(1, False) or through(0, False)
            case "Gemm" | "LayerNormalization" | "RMSNormalization":
                return _parameter_edits(node, 0, shifts) if _size(inputs[1]) == channels else None
            case "Slice":
                return self._modulation_edits(node, channels, shifts)
        return None

    def _modulation_edits(self, node: ir.Node, channels: int, shifts: bool) -> list[_Edit] | None:
        """Follow a slice of a per-request input to the layer of the conditioning graph that makes it."""
        source = operands(node)[0]
        widening, span = source.producer(), _span(node)
        if not (span and widening and widening.op_type == "Unsqueeze" and _last_item(operands(widening)[1]) == 1):
            return None
        vector, (axis, start, stop) = operands(widening)[0], span
        if not vector.is_graph_input() or vector.name not in self._fed or _readers(vector) != {widening}:
            return None
        others = [_span(reader) for reader in _readers(source) - {node}]
        apart = all(other and other[0] == axis and (other[2] <= start or other[1] >= stop) for other in others)
        joining = self._fed[vector.name].producer()
        if not (apart and axis == 2 and stop - start == channels and joining and joining.op_type == "Concat"):
            return None
        for part in operands(joining):
            layer = part.producer()
            if not (layer and layer.op_type == "Gemm" and (size := _size(Layer(layer).weight))):
                return None
            if start < size:
                alone = start + channels <= size and len(part.uses()) == 1
                return _parameter_edits(layer, start, shifts) if alone else None
            start -= size
        return None


def _parameter_edits(node: ir.Node, start: int, shifts: bool) -> list[_Edit] | None:
    weight, *bias = parameters = operands(node)[1:]
    if (shifts and not bias) or not all(value.is_initializer() and len(value.uses()) == 1 for value in parameters):
        return None
    return [_Edit(weight, start, False), *(_Edit(value, start, shifts) for value in bias)]


def _readers(value: ir.Value) -> set[ir.Node]:
    return {node for node in value.consumers() if node.op_type != "Shape"}


def _size(value: ir.Value) -> int | None:
    return stored(value).shape.numpy()[0] if value.is_initializer() else None


def _last_item(vector: ir.Value) -> int | None:
    if (node := vector.producer()) and node.op_type == "Concat":
        return _last_item(operands(node)[-1])
    return int(stored(vector).numpy()[-1]) if vector.is_initializer() else None


def _span(node: ir.Node) -> tuple[int, int, int] | None:
    """Return the axis, start and stop of a fixed slice along one axis."""
    bounds = operands(node)[1:]
    if node.op_type != "Slice" or len(bounds) != 3 or any(_size(bound) != 1 for bound in bounds):
        return None
    start, stop, axis = (int(stored(bound).numpy()[0]) for bound in bounds)
    return (axis, start, stop) if 0 <= start < stop else None
