"""The operators where the time goes: products, attention, convolutions and norms."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fewstep.backends.xla import quantized
from fewstep.backends.xla.quantized import Dequantized

# The largest head that cuDNN fuses on every GPU since Ampere.
CUDNN_MAX_HEAD = 128


def _precision(x: Any) -> Any:
    # By default a GPU rounds fp32 operands to TF32.
    return lax.Precision.HIGHEST if x.dtype == jnp.float32 else None


def gemm(x: Any, weight: Any, bias: Any = None, *, transB: int = 0) -> Any:
    if transB and isinstance(x, Dequantized) and isinstance(weight, Dequantized):
        y, dtype = quantized.product(x, weight), x.scale.dtype
    else:
        x, weight = (value.expand() if isinstance(value, Dequantized) else value for value in (x, weight))
        y, dtype = lax.dot_general(x, weight, (((1,), (transB,)), ((), ())), precision=_precision(x)), x.dtype
    bias = bias.expand() if isinstance(bias, Dequantized) else bias
    return (y if bias is None else y + bias).astype(dtype)


def attention(
    query: Any, key: Any, value: Any, bias: Any = None, *, scale: float, is_causal: int = 0, cudnn: bool = False
) -> Any:
    # These undo the graph's own transposes, and XLA drops both.
    query, key, value = (jnp.swapaxes(x, 1, 2) for x in (query, key, value))
    size = query.shape[-1]
    if cudnn and bias is None and size <= CUDNN_MAX_HEAD and size % 8 == 0:
        mixed = jax.nn.dot_product_attention(
            query, key, value, scale=scale, is_causal=bool(is_causal), implementation="cudnn"
        )
        return jnp.swapaxes(mixed, 1, 2)
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key, preferred_element_type=jnp.float32) * scale
    scores = scores if bias is None else scores + bias
    allowed = jnp.tri(query.shape[1], key.shape[1], dtype=bool) if is_causal else None
    return jnp.einsum("bhqk,bkhd->bhqd", jax.nn.softmax(scores, where=allowed).astype(value.dtype), value)


def conv(
    x: Any, weight: Any, bias: Any = None, *, kernel_shape: Sequence[int], strides: Sequence[int], pads: Sequence[int]
) -> Any:
    y = lax.conv_general_dilated(x, weight, strides, [pads[0::2], pads[1::2]], precision=_precision(x))
    return y if bias is None else y + bias[:, None, None]


def conv_transpose(
    x: Any, weight: Any, bias: Any, *, kernel_shape: Sequence[int], strides: Sequence[int], pads: Sequence[int]
) -> Any:
    # Written as the gradient of a convolution, which XLA hands to cuDNN's backward-data kernel.
    padding = [(size - 1 - pads[axis], size - 1 - pads[axis + 2]) for axis, size in enumerate(kernel_shape)]
    y = lax.conv_general_dilated(
        x,
        lax.rev(weight, (2, 3)),
        (1, 1),
        padding,
        lhs_dilation=strides,
        dimension_numbers=("NCHW", "IOHW", "NCHW"),
        precision=_precision(x),
    )
    return y + bias[:, None, None]


def layer_norm(x: Any, scale: Any, shift: Any = None, *, axis: int, epsilon: float) -> Any:
    wide = x.astype(jnp.float32)
    centred = wide - wide.mean(axis, keepdims=True)
    y = centred * lax.rsqrt(jnp.square(centred).mean(axis, keepdims=True) + epsilon) * scale
    return (y if shift is None else y + shift).astype(x.dtype)


def rms_norm(x: Any, scale: Any, *, axis: int, epsilon: float) -> Any:
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(jnp.square(wide).mean(axis, keepdims=True) + epsilon) * scale).astype(x.dtype)


def group_norm(x: Any, scale: Any, shift: Any, *, num_groups: int, epsilon: float) -> Any:
    """Sum by channel and then by group, so the picture is read once and keeps the layout that cuDNN likes."""

    def over_groups(by_channel: Any) -> Any:
        groups = by_channel.reshape(x.shape[0], num_groups, -1)
        return jnp.broadcast_to(groups.mean(2, keepdims=True), groups.shape).reshape(by_channel.shape)

    # Moments about a value from each channel do not cancel as moments about zero can.
    origin = x[:, :, x.shape[2] // 2, x.shape[3] // 2].astype(jnp.float32)
    offsets = x.astype(jnp.float32) - origin[:, :, None, None]
    first, second = offsets.mean((2, 3)), jnp.square(offsets).mean((2, 3))
    mean = over_groups(origin + first)
    variance = over_groups(second - jnp.square(first) + jnp.square(origin + first - mean))
    gain = lax.rsqrt(jnp.maximum(variance, 0) + epsilon) * scale
    return (x * gain[:, :, None, None] + (shift - mean * gain)[:, :, None, None]).astype(x.dtype)


def gelu(x: Any, *, approximate: str = "none") -> Any:
    wide = x.astype(jnp.float32)
    if approximate != "tanh":
        return jax.nn.gelu(wide, approximate=False).astype(x.dtype)
    # The same function as a sigmoid: XLA's tanh is a long polynomial, which makes this kernel slower than memory.
    gain = -2 * math.sqrt(2 / math.pi)
    return (wide / (1 + jnp.exp(wide * (gain + gain * 0.044715 * wide * wide)))).astype(x.dtype)


def concat_pair(first: Any, second: Any, *, axis: int) -> Any:
    """Concatenate as a sum of padded arrays, since XLA's own kernel for it runs at a third of memory speed."""

    def padded(x: Any, before: int, after: int) -> Any:
        return jnp.pad(x, [(before, after) if at == axis else (0, 0) for at in range(x.ndim)])

    return padded(first, 0, second.shape[axis]) + padded(second, first.shape[axis], 0)


OPERATORS: dict[str, Callable[..., Any]] = {
    "Attention": attention,
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "DequantizeLinear": quantized.dequantize,
    "Gemm": gemm,
    "GroupNormalization": group_norm,
    "LayerNormalization": layer_norm,
    "MatMul": lambda a, b: jnp.matmul(a, b, precision=_precision(a)),
    "QuantizeLinear": quantized.quantize,
    "RMSNormalization": rms_norm,
    "Softmax": lambda x, *, axis: jax.nn.softmax(x.astype(jnp.float32), axis).astype(x.dtype),
}
GPU_OPERATORS: dict[str, Callable[..., Any]] = {
    "Attention": functools.partial(attention, cudnn=True),
    "Gelu": gelu,
    # In this form, with no casts around it, XLA folds it into the product before it, which evaluates it in fp32.
    "GeluAfterGemm": lambda x, *, approximate="none": jax.nn.gelu(x, approximate == "tanh"),
    "ConcatPair": concat_pair,
}
TAKE_QUANTIZED = frozenset({"Gemm"})
