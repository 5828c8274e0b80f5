"""A graph with one more output, `observed`, which holds its activations reduced on the device."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import onnx_ir as ir

from fewstep.bundle import describe_file
from fewstep.manifest import Graph, TensorSpec
from fewstep_calibration.quantize.formats import Floats
from fewstep_calibration.quantize.network import Layer, Network, dtype_of, operands
from fewstep_calibration.quantize.rewriter import Rewriter
from fewstep_export.graph import FLOAT32, INT32, Value, concat

# How many whole tokens of each activation a run returns. The input `picks` chooses them, by fractions below 1.
PICKS = 16
# The rows of an activation's table, before the picked tokens.
HIGH, LOW, MEAN, TOKENS = range(4)

_NORMS = ("LayerNormalization", "RMSNormalization", "GroupNormalization")


class Activation(NamedTuple):
    """A matrix of tokens or a feature map, with its channels on axis 1."""

    name: str
    value: ir.Value
    channels: int
    spatial: bool


def activations_of(network: Network) -> list[Activation]:
    """Return what may be rounded to 8 bits: each site's input, and each convolution's output."""
    convolutions = [layer for site in network.sites if site.eligible and not site.linear for layer in site.layers]
    return [
        *(Activation(site.name, site.input, site.channels, not site.linear) for site in network.sites),
        *(Activation(output_name(layer), layer.node.outputs[0], layer.shape[0], True) for layer in convolutions),
    ]


def output_name(layer: Layer) -> str:
    return f"{layer.name}/output"


class Probe:
    """Observes a table of statistics by channel for each of `tabled`, and the peak of each of `watched`."""

    def __init__(self, network: Network, tabled: Sequence[Activation], watched: Sequence[tuple[str, ir.Value]]) -> None:
        self._graph = graph = Rewriter(network, share_weights=True)
        self.tabled, self._watched = tabled, watched
        self._ends = list(accumulate(1 + (TOKENS + PICKS) * one.channels for one in tabled))
        self._size = max(self._ends, default=0) + len(watched)
        picks = graph.input("picks", [PICKS], FLOAT32) if tabled else None
        places: dict[ir.Value, list[int]] = {}
        for at, value in enumerate([one.value for one in tabled] + [value for _, value in watched]):
            places.setdefault(value, []).append(at)
        reduced: dict[int, list[Value]] = {}

        def observe(value: ir.Value) -> None:
            for at in places.get(value, []):
                x = graph.of(value).cast(FLOAT32)
                reduced[at] = _table(x, tabled[at], picks) if picks and at < len(tabled) else [_peak(x)]

        graph.rewrite({}, observe)
        # ONNX Runtime takes nodes in order, or works back from the last. Either way it now frees activations early.
        parts = {
            at: concat(reduced[at], 0) if at < len(tabled) else reduced[at][0].reshape(1) for at in reversed(reduced)
        }
        graph.output("observed", concat([parts[at] for at in sorted(parts)], 0), [self._size])

    def save(self, root: Path, folder: Path) -> Graph:
        """Write the graph alone. Its weights stay where they are."""
        record, path = self._graph.source.record, self._graph.path_in(folder)
        path.write_bytes(ir.to_proto(self._graph.model()).SerializeToString())
        return msgspec.structs.replace(
            record,
            model=describe_file(root, path),
            inputs=record.inputs | ({"picks": TensorSpec("float32", (PICKS,))} if self.tabled else {}),
            outputs=record.outputs | {"observed": TensorSpec("float32", (self._size,))},
        )

    def tables(self, observed: Floats) -> Iterator[tuple[str, float, Floats]]:
        """Yield each activation's name, its number of tokens and its table, which has a column for each channel."""
        for one, part in zip(self.tabled, np.split(observed, self._ends), strict=False):
            yield one.name, float(part[0]), part[1:].reshape(-1, one.channels)

    def peaks(self, observed: Floats) -> Iterator[tuple[str, float]]:
        for (label, _), peak in zip(self._watched, observed[max(self._ends, default=0) :].tolist(), strict=True):
            yield label, math.inf if math.isnan(peak) else peak


def at_risk(network: Network, dtype: np.dtype[Any]) -> list[tuple[str, ir.Value]]:
    """Return the values of `dtype` that may overflow, layers' outputs and norms' inputs, each under its last layer."""
    layers, latest, found = {layer.node: layer.name for layer in network.layers}, "the input", {}
    for node in network.graph:
        if node in layers:
            latest = layers[node]
            found[node.outputs[0]] = latest
        elif node.op_type in _NORMS:
            found.setdefault(operands(node)[0], latest)
    return [(label, value) for value, label in found.items() if dtype_of(value) == dtype]


def attention_inputs(node: ir.Node) -> list[tuple[str, ir.Value]]:
    return [(f"{node.name}/{role}", value) for role, value in zip("qkv", operands(node), strict=True)]


def _peak(x: Value) -> Value:
    return x.op("Abs").op("ReduceMax", keepdims=0)


def _table(x: Value, activation: Activation, picks: Value) -> list[Value]:
    tokens = x.transpose(0, 2, 3, 1).reshape(-1, activation.channels) if activation.spatial else x
    count = tokens.dims(0).cast(FLOAT32)
    rows = [
        tokens.reduce("ReduceMax", 0),
        tokens.op("Neg").reduce("ReduceMax", 0).op("Neg"),
        tokens.reduce("ReduceMean", 0),
        tokens.op("Gather", (picks * count).cast(INT32)),
    ]
    return [count, concat(rows, 0).reshape(-1)]
