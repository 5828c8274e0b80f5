"""Tracing an ONNX graph into JAX, node by node."""

from collections.abc import Mapping
from typing import Any

from fewstep.backends.xla import kernels, operators
from fewstep.backends.xla.fusion import gpu_nodes
from fewstep.backends.xla.quantized import Dequantized
from fewstep.backends.xla.reader import Model
from fewstep.errors import BackendError

COMPILER_OPTIONS: dict[str, Any] = {
    # cuBLASLt has the fast 8-bit products, and nothing to tune for minutes.
    "xla_gpu_enable_triton_gemm": False,
    # Merging products that share an input would copy their weights on every run.
    "xla_gpu_dot_merger_threshold_mb": 0,
}

_OPERATORS = operators.OPERATORS | kernels.OPERATORS


def lower(model: Model, weights: Mapping[str, Any], inputs: Mapping[str, Any], *, on_gpu: bool) -> dict[str, Any]:
    """Compute a graph's outputs. Shapes and constants stay numpy arrays, so they are known while tracing."""
    values = {"": None, **model.constants, **weights, **inputs}
    table = _OPERATORS | (kernels.GPU_OPERATORS if on_gpu else {})
    for node in gpu_nodes(model) if on_gpu else model.nodes:
        if node.op_type not in table:
            raise BackendError(f"The xla back end has no {node.op_type} operator. Upgrade fewstep, or use onnxruntime.")
        arguments = [values[name] for name in node.inputs]
        if node.op_type not in kernels.TAKE_QUANTIZED:
            arguments = [value.expand() if isinstance(value, Dequantized) else value for value in arguments]
        values[node.output] = table[node.op_type](*arguments, **node.attributes)
    return {name: values[name] for name in model.outputs}
