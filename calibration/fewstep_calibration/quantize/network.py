"""One of a bundle's graphs, read back, and the layers in it. Everything here goes by structure, not by name."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from fewstep.bundle import Bundle
from fewstep.errors import BundleError

# Tensor cores take 8-bit operands in multiples of this.
ALIGNMENT = 16


@dataclass(frozen=True, eq=False)
class Layer:
    """A Gemm, Conv or ConvTranspose with a stored weight."""

    node: ir.Node

    @property
    def name(self) -> str:
        return str(self.node.name)

    @property
    def linear(self) -> bool:
        return self.node.op_type == "Gemm"

    @property
    def input(self) -> ir.Value:
        return operands(self.node)[0]

    @property
    def weight(self) -> ir.Value:
        return operands(self.node)[1]

    @property
    def bias(self) -> ir.Value | None:
        return next(iter(operands(self.node)[2:]), None)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(stored(self.weight).shape.numpy())

    @property
    def work(self) -> float:
        """Multiplications for each token or pixel of its input."""
        strides = self.node.attributes.get_ints("strides", ()) if self.node.op_type == "Conv" else ()
        return math.prod(self.shape) / math.prod(strides)


@dataclass(frozen=True, eq=False)
class Site:
    """Layers that read one activation, such as queries, keys and values. They are quantized together or not at all."""

    layers: tuple[Layer, ...]
    eligible: bool

    @property
    def name(self) -> str:
        return self.layers[0].name

    @property
    def input(self) -> ir.Value:
        return self.layers[0].input

    @property
    def linear(self) -> bool:
        return self.layers[0].linear

    @property
    def channels(self) -> int:
        return self.layers[0].shape[self.layers[0].node.op_type != "ConvTranspose"]


class Network:
    def __init__(self, bundle: Bundle, name: str) -> None:
        self.name, self.record = name, bundle.manifest.graphs[name]
        path = bundle.graph_path(self.record)
        try:
            self.graph = ir.load(path).graph
        except DecodeError as error:
            raise BundleError(f"{path} is not an ONNX graph ({error}). Export the bundle again.") from error
        # A ControlNet's layers have the names of the denoiser's, so its own name goes before them.
        for node in self.graph if bundle.manifest.wiring[name].role == "controlnet" else ():
            node.name = f"{name}/{node.name}"
        self._weights = bundle.path(self.record.weights) if self.record.weights else None
        self.layers = [
            Layer(node)
            for node in self.graph
            if node.op_type in ("Gemm", "Conv", "ConvTranspose") and operands(node)[1].is_initializer()
        ]

    @functools.cached_property
    def sites(self) -> list[Site]:
        groups: dict[tuple[ir.Value, bool], list[Layer]] = {}
        for layer in self.layers:
            # The layers that read the latent and write the prediction are small, and every error there shows.
            inner = layer not in (self.layers[0], self.layers[-1])
            aligned = layer.shape[0] % ALIGNMENT == layer.shape[1] % ALIGNMENT == 0
            eligible = inner and aligned and layer.node.op_type != "ConvTranspose"
            groups.setdefault((layer.input, eligible), []).append(layer)
        return [Site(tuple(layers), eligible) for (_, eligible), layers in groups.items()]

    def read(self, value: ir.Value) -> NDArray[Any]:
        """Map a weight from the file that the manifest names, whatever file the graph names."""
        tensor = stored(value)
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor.numpy()
        if self._weights is None or (tensor.offset or 0) + tensor.nbytes > self._weights.stat().st_size:
            raise BundleError(f"The weights of the {self.name} graph lack {value.name}. Export the bundle again.")
        data = np.memmap(self._weights, mode="r", offset=tensor.offset or 0, shape=tensor.nbytes)
        return np.asarray(data).view(tensor.dtype.numpy()).reshape(tensor.shape.numpy())


class PerStep(NamedTuple):
    """The denoiser or a ControlNet, which are quantized alike, and the conditioning graph that feeds it."""

    network: Network
    conditioning: Network


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def stored(value: ir.Value) -> ir.TensorProtocol:
    if value.const_value is None:
        raise ValueError(f"{value.name} is not stored in the graph")
    return value.const_value


def dtype_of(value: ir.Value) -> np.dtype[Any]:
    if value.dtype is None:
        raise BundleError(f"The graph does not give the type of {value.name}. Export the bundle again.")
    return value.dtype.numpy()
