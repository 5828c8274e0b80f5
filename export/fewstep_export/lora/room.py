"""Rewriting finished graphs so that each linear and convolution has a low-rank branch, fed by graph inputs."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from fewstep.errors import RequestError
from fewstep.lora.matching import DENOISER
from fewstep.manifest.lora import FACTORS, SCALES, LoraRoom
from fewstep_export.graph import GraphBuilder, Value
from fewstep_export.layers import fold_upsampling
from fewstep_export.lora.merge import by_role
from fewstep_export.weights import Weights

GRAPHS = ("conditioning", "denoiser")
LAYERS = ("Gemm", "Conv", "ConvTranspose")
# TensorRT's limit on a tensor.
MAX_ELEMENTS = 2**31 - 1


def leave_room(rank: int, builders: Iterable[GraphBuilder], opened: Iterable[Weights]) -> LoraRoom:
    """Change the graphs of the denoising network, and return the record of their new inputs."""
    shapes = by_role(opened)[DENOISER].layers
    nodes = {
        builder: [node for node in builder.model().graph if node.op_type in LAYERS and node.name in shapes]
        for builder in builders
        if builder.name in GRAPHS
    }
    layers = {builder.name: {str(node.name): shapes[str(node.name)] for node in nodes[builder]} for builder in nodes}
    most = MAX_ELEMENTS // sum(shape[0] + math.prod(shape[1:]) for shape in shapes.values())
    if isinstance(rank, bool) or not isinstance(rank, int) or not 1 <= rank <= min(most, 1024):
        raise RequestError(
            f"lora_rank is {rank!r}; for this model it must be a whole number from 1 to {min(most, 1024)}."
        )
    room = LoraRoom(rank, layers)
    for builder, found in nodes.items():
        _add_branches(builder, found, room)
    return room


def _add_branches(builder: GraphBuilder, nodes: Sequence[ir.Node], room: LoraRoom) -> None:
    slots, rank = room.slots(builder.name), room.rank
    factors = builder.input(FACTORS, [max(slot.up.stop for slot in slots.values())])
    scales = builder.input(SCALES, [len(slots), rank])
    for node in nodes:
        slot, shape = slots[str(node.name)], room.layers[builder.name][str(node.name)]
        down = factors.slice(0, slot.down.start, slot.down.stop)
        up = factors.slice(0, slot.up.start, slot.up.stop).reshape(rank, shape[0])
        scale = scales.slice(0, slot.row, slot.row + 1)
        given, made = node.inputs[0], node.outputs[0]
        assert given is not None
        x = Value(builder, given, builder.dtype)
        if node.op_type == "Gemm":
            change = (x.op("MatMul", down.reshape(rank, -1).transpose(1, 0)) * scale).op("MatMul", up)
        else:
            narrow = _convolve(node, x, down.reshape(rank, *shape[1:])) * scale.unsqueeze(2, 3)
            kernel = up.transpose(1, 0).unsqueeze(2, 3)
            change = narrow.op("Conv", kernel, kernel_shape=[1, 1], strides=[1, 1], pads=[0] * 4)
        _add_to(made, change)
    builder.model().graph.sort()


def _convolve(node: ir.Node, x: Value, kernel: Value) -> Value:
    if node.op_type == "ConvTranspose":
        folding = fold_upsampling(np.eye(9, dtype=np.float32).reshape(9, 1, 3, 3)).reshape(9, 16)
        taps = kernel.reshape(0, 0, 9).op("MatMul", x.graph.constant(folding, x.dtype))
        kernel = taps.reshape(0, 0, 4, 4).transpose(1, 0, 2, 3)
    return x.op(node.op_type, kernel, **{name: attribute.value for name, attribute in node.attributes.items()})


def _add_to(value: ir.Value, change: Value) -> None:
    """Make all that read a value read it plus `change`."""
    readers = list(value.uses())
    total = (Value(change.graph, value, change.dtype) + change).ir
    for node, index in readers:
        node.replace_input_with(index, total)
    if value.is_graph_output():
        outputs = change.graph.model().graph.outputs
        outputs[outputs.index(value)] = total
        value.name, total.name, total.shape = f"{value.name}_before_lora", value.name, value.shape
