"""The nodes of an 8-bit layer, in the one form that ONNX Runtime, TensorRT and XLA all turn into an 8-bit kernel."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewstep_calibration.quantize.formats import INT8, Floats, Format, Rounded, round_weight, scales_for, widen
from fewstep_calibration.quantize.network import Layer, Site, dtype_of
from fewstep_calibration.quantize.rewriter import Rewriter
from fewstep_calibration.quantize.schemes import OutputRange, Scheme
from fewstep_export.graph import FLOAT32, Value

# Keeps a token of zeros from being divided by zero; it is a normal number in fp16.
_SMALLEST_PEAK = 2.0**-14
# ONNX Runtime picks an int8 kernel 18 times slower when layers share a QuantizeLinear, and it merges equal nodes.
# With a single scale the axis means nothing, so each layer of a site takes another.
_AXES = (1, 0, -1, -2)


class RoundedLayer:
    """A layer's 8-bit weight and its bias. Without a scheme, only the weight is rounded.

    With `output`, the weight and bias map that range to -1 to 1, so that one scale suits every channel of the result.
    Create each before the graph's other nodes: ONNX Runtime then expands a weight only when it is needed.
    """

    def __init__(
        self,
        graph: Rewriter,
        layer: Layer,
        format_: Format,
        scheme: Scheme | None = None,
        output: OutputRange | None = None,
        *,
        fp32_scales: bool = True,
    ) -> None:
        self._graph, self.layer, self.format, self._scheme, self.output = graph, layer, format_, scheme, output
        self.dtype = dtype_of(layer.weight)
        self.scale_dtype = FLOAT32 if fp32_scales else self.dtype
        name, outputs = layer.name, layer.shape[:1]
        values = graph.weight(f"{name}/values", layer.shape, self._take_values, format_.dtype)
        scales = graph.weight(f"{name}/scales", outputs, self._read_scales, self.scale_dtype)
        # ONNX Runtime wants the zeros spelled out, and fails on some CPUs if layers share them.
        zeros = [graph.weight_from(f"{name}/zeros", np.zeros(outputs), format_.dtype)] if format_ == INT8 else []
        self.weight = values.op("DequantizeLinear", scales, *zeros, axis=0, dtype=self.scale_dtype)
        self.bias = None
        if layer.bias or output or (scheme and layer.linear):
            bias_dtype = self.scale_dtype if scheme else self.dtype
            self.bias = graph.weight(f"{name}/bias", outputs, self._read_bias, bias_dtype)

    @functools.cached_property
    def _rounded(self) -> tuple[Rounded, Floats]:
        layer, scheme = self.layer, self._scheme
        rescaling = self._graph.rescalings.get(layer.weight)
        return round_weight(
            self._graph.source.read(layer.weight),
            self.format,
            self.scale_dtype,
            rows=rescaling.factor if rescaling else None,
            columns=scheme.smoothing if scheme else None,
            means=(scheme.mean, scheme.transform(scheme.mean)) if scheme and layer.linear else None,
        )

    def _take_values(self) -> NDArray[Any]:
        """Hand over the values and keep only the rest, so that one weight at a time is in memory."""
        (values, scales), drift = self._rounded
        self._rounded = Rounded(np.empty(0), scales), drift
        return values

    def _read_scales(self) -> NDArray[Any]:
        scales = self._rounded[0].scales
        return scales / self.output.radius if self.output else scales

    def _read_bias(self) -> NDArray[Any]:
        bias = self._rounded[1] + (widen(self._graph.read(self.layer.bias)) if self.layer.bias else 0)
        return (bias - self.output.centre) / self.output.radius if self.output else bias


def weight_only(graph: Rewriter, rounded: RoundedLayer) -> Value:
    layer, bias = rounded.layer, [rounded.bias] if rounded.bias else []
    return graph.copy(layer.node, graph.of(layer.input), rounded.weight.cast(rounded.dtype), *bias)


def transformed(graph: Rewriter, site: Site, scheme: Scheme) -> Value:
    """Centre and smooth a site's input with nodes of its own. Other readers of that input see no change."""
    x, shape = graph.of(site.input), (-1,) if site.linear else (-1, 1, 1)
    if scheme.centre is not None:
        x = x - graph.weight_from(f"{site.name}/centre", scheme.centre, x.dtype)
    if scheme.smoothing is not None:
        x = x * graph.weight_from(f"{site.name}/smoothing", (1 / scheme.smoothing).reshape(shape), x.dtype)
    return x


def product(graph: Rewriter, site: Site, rounded: RoundedLayer, x: Value, peak: float | None) -> Value:
    """Apply one of a site's layers to `x`, which has the scheme's transform in it."""
    layer, bias = rounded.layer, [rounded.bias] if rounded.bias else []
    x, axis = x.cast(rounded.scale_dtype), _AXES[site.layers.index(layer) % len(_AXES)]
    if peak is None:
        peaks = x.op("Abs").reduce("ReduceMax", 1).op("Max", _SMALLEST_PEAK)
        y = graph.copy(layer.node, through_8_bits(x / peaks, rounded.format, 1.0, axis), rounded.weight) * peaks
    elif layer.linear:
        y = graph.copy(layer.node, through_8_bits(x, rounded.format, peak, axis), rounded.weight)
    else:
        y, bias = graph.copy(layer.node, through_8_bits(x, rounded.format, peak, axis), rounded.weight, *bias), []
    if rounded.output:
        centre, radius = (
            graph.weight_from(f"{layer.name}/output_{name}", array.reshape(-1, 1, 1), y.dtype)
            for name, array in rounded.output._asdict().items()
        )
        y = through_8_bits(y, rounded.format, 1.0) * radius + centre
    # ONNX Runtime has no int8 Gemm with a float bias, so the bias is a node of its own.
    return sum(bias, y).cast(rounded.dtype)


def through_8_bits(x: Value, format_: Format, peak: float, axis: int = 1) -> Value:
    scale = x.graph.constant(scales_for(peak, format_, x.dtype), x.dtype)
    zero = x.graph.constant(0, format_.dtype)
    values = x.op("QuantizeLinear", scale, zero, axis=axis, dtype=format_.dtype)
    return values.op("DequantizeLinear", scale, zero, dtype=x.dtype)
