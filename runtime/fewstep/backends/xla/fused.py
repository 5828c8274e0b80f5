"""Runs of nodes that cost fewer passes over memory if a product writes their result itself."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fewstep.backends.xla import kernels, quantized
from fewstep.backends.xla.choices import Choice, Choose
from fewstep.backends.xla.gpu_attention import (
    KEY_TILE,
    MANY_KEYS,
    cudnn_takes,
    fastest_attention,
    gpu_attention,
    hopper_apart,
    hopper_takes,
    whole_tiles,
)
from fewstep.backends.xla.operators import concat_pair
from fewstep.backends.xla.quantized import Dequantized

# Between candidates. An 8-bit product is rounded to bf16 in one of them, which flips some roundings to fp8 after it.
PRODUCT_TOLERANCE, FP8_TOLERANCE = 0.01, 0.05


def gelu_product(x: Dequantized, weight: Dequantized, bias: Any, scale: Any, zero: Any, *, choose: Choose) -> Any:
    """An fp8 linear layer with one scale for its weight, then GELU, then rounding to fp8 for the next layer."""

    def apart(*layer: Any) -> Any:
        return quantized.quantize(kernels.gelu(kernels.gemm(*layer, transB=1), approximate="tanh"), scale, zero)

    def activated(*layer: Any) -> Any:
        return quantized.quantize(lax.optimization_barrier(jax.nn.gelu(_finished_product(*layer))), scale, zero)

    def rounded(*layer: Any) -> Any:
        largest = float(jnp.finfo(zero.dtype).max)
        return jnp.clip(jax.nn.gelu(_finished_product(*layer)) / scale, -largest, largest).astype(zero.dtype)

    candidates = {"apart": apart, "GELU in the product": activated, "GELU and rounding in the product": rounded}
    return choose(Choice("product and GELU", candidates, FP8_TOLERANCE), x, weight, bias)


def joint_attention(x: Any, *operands: Any, scale: float, choose: Choose) -> Any:
    """Attention over the image's tokens, which are still to be projected from `x`, and the text's.

    `operands` has the weight, the bias and the text's projection for the queries, then the keys, then the values.
    """
    parts = [operands[at : at + 3] for at in (0, 3, 6)]
    rows, words, _, head_size = operands[2].shape
    tokens = jax.tree.leaves(x)[0].shape[0] // rows + words
    if tokens < MANY_KEYS or not cudnn_takes(head_size):
        heads_first = (jnp.swapaxes(_joined(x, *part), 1, 2) for part in parts)
        return gpu_attention(*heads_first, scale=scale, choose=choose)

    def joined(x: Any, parts: Any) -> list[Any]:
        joins = {"copied": lambda *operands: whole_tiles(_joined(*operands)), "in place": _joined_in_place}
        candidates = {name: functools.partial(_each, join) for name, join in joins.items()}
        inputs = choose(Choice("projections and joins", candidates, PRODUCT_TOLERANCE), x, parts)
        mixed = fastest_attention(*inputs, keys=tokens, scale=scale, choose=choose)
        return [mixed[:, : tokens - words], mixed[:, tokens - words : tokens]]

    def apart(x: Any, parts: Any) -> list[Any]:
        shape = rows, -1, *operands[2].shape[2:]
        inputs = ([_finished_product(x, weight, bias).reshape(shape), text] for weight, bias, text in parts)
        return hopper_apart(*inputs, keys=tokens, scale=scale)

    candidates = {"joined": joined}
    if hopper_takes(head_size) and (tokens - words) % KEY_TILE == 0:
        candidates["Hopper, apart"] = apart
    mixed = choose(Choice("projections and attention", candidates, PRODUCT_TOLERANCE), x, parts)
    # With the heads merged, as where the graph splits it again, XLA drops this join.
    merged = jnp.concatenate([part.reshape(*part.shape[:2], -1) for part in mixed], 1)
    return jnp.swapaxes(merged.reshape(rows, tokens, -1, head_size), 1, 2)


def _each(join: Any, x: Any, parts: Any) -> list[Any]:
    return [join(x, *part) for part in parts]


def _joined(x: Any, weight: Any, bias: Any, text: Any) -> Any:
    return concat_pair(kernels.gemm(x, weight, bias, transB=1).reshape(len(text), -1, *text.shape[2:]), text, axis=1)


def _joined_in_place(x: Any, weight: Any, bias: Any, text: Any) -> Any:
    """Project blank tokens too, and write the text's over them. That costs less than copying the image's."""
    values = x.values if isinstance(x, Dequantized) else x
    image = values.reshape(len(text), -1, values.shape[1])
    text = whole_tiles(text, before=image.shape[1])
    padded = jnp.pad(image, [(0, 0), (0, text.shape[1]), (0, 0)]).reshape(-1, values.shape[1])
    projected = _finished_product(Dequantized(padded, x.scale) if isinstance(x, Dequantized) else padded, weight, bias)
    return lax.dynamic_update_slice_in_dim(projected.reshape(len(text), -1, *text.shape[2:]), text, image.shape[1], 1)


def _finished_product(x: Any, weight: Any, bias: Any) -> Any:
    """In this form XLA hands cuBLASLt the bias, and with fp8 operands their scales."""
    x, weight = (
        y.values.astype(y.scale.dtype) * y.scale.reshape(()) if isinstance(y, Dequantized) else y for y in (x, weight)
    )
    return kernels.gemm(x, weight, bias, transB=1)
