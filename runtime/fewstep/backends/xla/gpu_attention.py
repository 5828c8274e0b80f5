"""Attention on a GPU. Here tokens come before heads, which is how the projections leave them."""

import functools
from typing import Any

import jax
import jax.extend.backend
import jax.numpy as jnp
from jax import lax

from fewstep.backends.xla.attention import attention
from fewstep.backends.xla.choices import Choice, Choose
from fewstep.backends.xla.operators import concat_pair

# The largest head that cuDNN fuses on every GPU since Ampere.
CUDNN_MAX_HEAD = 128
# cuDNN is about a tenth faster if the count of keys is a multiple of its tile.
KEY_TILE = 128
# With fewer keys, attention takes too little time to be worth a trial.
MANY_KEYS = 1024
# The mean of this many keys stands for the mean of all.
MEAN_KEYS = 512


def gpu_attention(
    query: Any, key: Any, value: Any, bias: Any = None, *, scale: float, is_causal: int = 0, choose: Choose
) -> Any:
    """ONNX's operator, whose heads come first."""
    if bias is not None or not cudnn_takes(query.shape[-1]):
        return attention(query, key, value, bias, scale=scale, is_causal=is_causal)
    # These undo the graph's own transposes, and XLA drops both.
    query, key, value = (jnp.swapaxes(x, 1, 2) for x in (query, key, value))
    if is_causal or key.shape[1] < MANY_KEYS:
        mixed = _cudnn(query, key, value, scale=scale, is_causal=bool(is_causal))
    else:
        mixed = fastest_attention(query, key, value, keys=key.shape[1], scale=scale, choose=choose)
    return jnp.swapaxes(mixed, 1, 2)


def cudnn_takes(head_size: int) -> bool:
    return head_size <= CUDNN_MAX_HEAD and head_size % 8 == 0


def hopper_takes(head_size: int) -> bool:
    capability = getattr(jax.extend.backend.get_default_device(), "compute_capability", None)
    return capability == "9.0" and head_size in (64, 128)


def fastest_attention(query: Any, key: Any, value: Any, *, keys: int, scale: float, choose: Choose) -> Any:
    """Attend to the first `keys` keys. Any others only fill the last tile."""
    kernels = {"cudnn": plain}
    if keys % KEY_TILE:
        kernels |= {"cudnn, masked keys": masked, "cudnn, filler keys": filled}
    if hopper_takes(query.shape[-1]):
        kernels["Hopper"] = hopper
    candidates = {name: functools.partial(kernel, keys=keys, scale=scale) for name, kernel in kernels.items()}
    choice = Choice(f"attention to {keys} keys", candidates, 4 * float(jnp.finfo(query.dtype).eps))
    return choose(choice, query, key, value)


def plain(query: Any, key: Any, value: Any, *, keys: int, scale: float) -> Any:
    return _cudnn(query, key[:, :keys], value[:, :keys], scale=scale)


def masked(query: Any, key: Any, value: Any, *, keys: int, scale: float) -> Any:
    lengths = jnp.full(len(key), keys, jnp.int32)
    return _cudnn(query, whole_tiles(key), whole_tiles(value), scale=scale, key_value_seq_lengths=lengths)


def filled(query: Any, key: Any, value: Any, *, keys: int, scale: float) -> Any:
    """Fill the last tile with keys whose values are zeros, and give back the share of the softmax that they take.

    Each is the mean of other keys, which keeps that share under a fifth whatever the queries are.
    """
    mean, fillers = key[:, :MEAN_KEYS].mean(1, keepdims=True), -keys % KEY_TILE

    def fill(x: Any, token: Any) -> Any:
        if x.shape[1] == keys:
            return concat_pair(x, token.repeat(fillers, 1), axis=1)
        return lax.dynamic_update_slice_in_dim(x, token.repeat(fillers, 1), keys, 1)

    mixed, log_total = _cudnn_with_log_total(query, fill(key, mean), fill(value, jnp.zeros_like(mean)), scale)
    score = (query.astype(jnp.float32) * mean.astype(jnp.float32)).sum(3) * scale
    gain = 1 / (1 - fillers * jnp.exp(score - log_total))
    return (mixed * gain[..., None]).astype(mixed.dtype)


def hopper(query: Any, key: Any, value: Any, *, keys: int, scale: float) -> Any:
    return hopper_apart([query], [key], [value], keys=keys, scale=scale)[0]


def hopper_apart(*parts: list[Any], keys: int, scale: float) -> list[Any]:
    """Take the queries, the keys and the values each in parts. All but the last part must fill whole tiles."""
    from fewstep.backends.xla import hopper_attention  # if Pallas changes, only this candidate fails

    return hopper_attention.attention(*parts, key_count=keys, scale=scale)


def whole_tiles(x: Any, before: int = 0) -> Any:
    """Add tokens of zeros until these, with the `before` others that they follow, fill whole tiles."""
    return jnp.pad(x, [(0, -(before + size) % KEY_TILE if axis == 1 else 0) for axis, size in enumerate(x.shape)])


def _cudnn(query: Any, key: Any, value: Any, **options: Any) -> Any:
    return jax.nn.dot_product_attention(query, key, value, implementation="cudnn", **options)


def _cudnn_with_log_total(query: Any, key: Any, value: Any, scale: float) -> tuple[Any, Any]:
    """Also return the logarithm of each softmax's denominator, in fp32.

    JAX's public function wraps this one, and rounds that to 16 bits. If it moves, the trial rejects its caller.
    """
    from jax._src.cudnn.fused_attention_stablehlo import dot_product_attention

    mixed, log_total = dot_product_attention(query, key, value, scale=scale, return_residual=True)
    return mixed, jnp.swapaxes(log_total, 1, 2)
