"""Z-Image's single-stream transformer (Z-Image Team 2025), as a per-request and a per-step graph.

The caption's own blocks do not depend on the timestep, so they run once for a request.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from fewstep.manifest.graphs import Positive
from fewstep.request.text import MAX_SEQUENCE_LENGTH, TOKEN_BLOCK
from fewstep_export.configs import Config, Factor
from fewstep_export.graph import FLOAT16, FLOAT32, GraphBuilder, Value, concat
from fewstep_export.layers import Module, attention, plain_layer_norm, silu, sinusoidal, split_heads
from fewstep_export.modulation import Modulations
from fewstep_export.networks import EMA_OPTIONS, EVALUATIONS, ROWS
from fewstep_export.networks.joint import TIME_FEATURES, Parts
from fewstep_export.networks.qwen3 import token_range
from fewstep_export.networks.rotary import Rotary, require_axes
from fewstep_export.networks.transformer import TransformerGraph
from fewstep_export.weights import Weights

PATCH = 2
SIDES = (PATCH, 384)
TOKENS = token_range(padded=False)
# In the trained model, what attention and feed-forward layers write is reported to reach 900,000. A norm follows
# each, so fp16 can hold it at the first of these fractions, up to 8 million, and the stream at the second.
FP16_BRANCH_GAIN, FP16_STREAM_GAIN = 2.0**-7, 2.0**-4
_TIME_WIDTH, _FINAL = 1024, "all_final_layer.2-1"
_BLOCK = ("scale", "gate", "ff_scale", "ff_gate")


class ZImageConfig(Config, frozen=True):
    # diffusers gives every head its own keys, and this graph's tables are as long as it needs.
    ignored = EMA_OPTIONS | {"n_kv_heads", "axes_lens"}

    all_patch_size: tuple[Literal[2]] = (2,)
    all_f_patch_size: tuple[Literal[1]] = (1,)
    in_channels: Positive = 16
    dim: Positive = 3840
    n_layers: Positive = 30
    n_refiner_layers: Positive = 2
    n_heads: Positive = 30
    norm_eps: Factor = 1e-5
    qk_norm: Literal[True] = True
    cap_feat_dim: Positive = 2560
    siglip_feat_dim: None = None
    rope_theta: Factor = 256
    t_scale: Factor = 1000
    axes_dims: tuple[Positive, Positive, Positive] = (32, 48, 48)


def z_image(config: ZImageConfig, weights: Weights, dtype: np.dtype[Any]) -> list[GraphBuilder]:
    require_axes("axes_dims", config.axes_dims, config.dim // config.n_heads)
    blocks = [f"noise_refiner.{index}" for index in range(config.n_refiner_layers)]
    blocks += [f"layers.{index}" for index in range(config.n_layers)]
    layout: dict[str, Sequence[str]] = dict.fromkeys(blocks, _BLOCK)
    modulations = Modulations(layout | {_FINAL: ("scale",)}, config.dim)
    return [build(config, modulations, weights, dtype) for build in (_conditioning, _denoiser)]


def _conditioning(
    config: ZImageConfig, modulations: Modulations, weights: Weights, dtype: np.dtype[Any]
) -> GraphBuilder:
    graph = GraphBuilder("conditioning", dtype, rows=ROWS, evaluations=EVALUATIONS, tokens=TOKENS)
    root, width, features = Module(graph, weights), config.dim, config.cap_feat_dim
    states = graph.take("qwen3", "hidden", ["rows", "tokens", features], FLOAT32)
    prompted = graph.take("qwen3", "prompted", ["rows", "tokens"], FLOAT32).cast(dtype).unsqueeze(2)
    words = root["cap_embedder.0"].rms_norm(states, features, config.norm_eps).cast(dtype)
    words = root["cap_embedder.1"].linear(words, features, width)
    rotary = _rotary(graph, config)
    blocks = _Blocks(config, dtype, rotary.rotation(rotary.along(0, TOKENS[1] + 2).slice(1, states.dims(1) + 1)))
    context = blocks.scaled(words * prompted - root["cap_pad_token"].parameter([1, width]) * (prompted - 1.0))
    for index in range(config.n_refiner_layers):
        context = blocks(root["context_refiner"][index], context, {})

    # Its time runs from 0 at pure noise to 1.
    timesteps = (graph.input("timesteps", ["evaluations"], FLOAT32) - 1000.0) / -1000.0 * config.t_scale
    size = min(width, TIME_FEATURES)
    time = silu(root["t_embedder.mlp.0"].dense(sinusoidal(timesteps, TIME_FEATURES), TIME_FEATURES, _TIME_WIDTH))
    time = root["t_embedder.mlp.2"].dense(time, _TIME_WIDTH, size)
    *names, final = modulations.layout
    vectors = [modulations.project(root[name]["adaLN_modulation.0"], name, time, size) for name in names]
    vectors.append(modulations.project(root[final]["adaLN_modulation.1"], final, silu(time), size))
    modulation = modulations.for_rows(concat(vectors, 1), states.dims(0))
    graph.output("context", context, ["rows", "context_tokens", width])
    graph.output("modulation", modulation, ["evaluation_rows", modulations.size])
    graph.checksum(context, modulation)
    return graph


def _denoiser(config: ZImageConfig, modulations: Modulations, weights: Weights, dtype: np.dtype[Any]) -> GraphBuilder:
    width, channels = config.dim, config.in_channels
    network = TransformerGraph("denoiser", modulations, weights, dtype, channels, SIDES, context_tokens=TOKENS)
    root, latents, parts, context = network.root, network.latents, network.parts, network.take_context()
    down, across = latents.dims(2) / PATCH, latents.dims(3) / PATCH
    tokens, words, features = down * across, context.dims(1), channels * PATCH**2

    # A learned token at the origin fills the image's last block. Others attend to it, so it cannot be left out.
    filled = (tokens + (TOKEN_BLOCK - 1)) / TOKEN_BLOCK * TOKEN_BLOCK
    patches = latents.cast(dtype).reshape(0, channels, down, PATCH, across, PATCH).transpose(0, 2, 4, 3, 5, 1)
    x = root["all_x_embedder.2-1"].linear(patches.reshape(0, -1, features), features, width)
    filler = root["x_pad_token"].parameter([1, width]).expand(latents.dims(0), TOKEN_BLOCK, width)
    rotary = _rotary(network.graph, config)
    sequence = rotary.along(0, MAX_SEQUENCE_LENGTH + 2)  # the caption counts from 1, and the image comes next
    grid = rotary.grid(down, across) * sequence.slice(words + 1, words + 2)
    turns = grid.then(rotary.origin(TOKEN_BLOCK)).slice(0, filled)

    blocks = _Blocks(config, dtype, rotary.rotation(turns))
    x = blocks.scaled(concat([x, filler], 1).slice(1, 0, filled))
    for index in range(config.n_refiner_layers):
        x = blocks(block := root["noise_refiner"][index], x, parts[block.name])
    x = concat([x, context], 1)
    blocks = _Blocks(config, dtype, rotary.rotation(turns.then(sequence.slice(1, words + 1))))
    for index in range(config.n_layers):
        x = blocks(block := root["layers"][index], x, parts[block.name])

    x = plain_layer_norm(x.slice(1, 0, tokens), width, 1e-6 * blocks.gain**2) * parts[_FINAL]["scale"]
    cells = root[_FINAL]["linear"].linear(x, width, features).reshape(0, down, across, PATCH, PATCH, channels)
    # It predicts the velocity toward the picture, and samplers take the one toward noise.
    return network.predict(cells.op("Neg").transpose(0, 5, 1, 3, 2, 4))


def _rotary(graph: GraphBuilder, config: ZImageConfig) -> Rotary:
    return Rotary(graph, config.axes_dims, config.rope_theta, SIDES[1] // PATCH)


@dataclass(frozen=True)
class _Blocks:
    """Attention and then a feed-forward layer, each between two norms."""

    config: ZImageConfig
    dtype: np.dtype[Any]
    rotate: Callable[[Value], Value]

    @property
    def gain(self) -> float:
        return FP16_STREAM_GAIN if self.dtype == FLOAT16 else 1.0

    def scaled(self, x: Value) -> Value:
        return _times(x, self.gain)

    def __call__(self, block: Module, x: Value, parts: Parts) -> Value:
        """With no `parts`, the block is not modulated."""
        width, epsilon = self.config.dim, self.config.norm_eps
        branch_gain = FP16_BRANCH_GAIN if self.dtype == FLOAT16 else 1.0
        for norm, prefix, layer in (("attention_norm", "", self._attend), ("ffn_norm", "ff_", self._feed_forward)):
            normed = block[f"{norm}1"].rms_norm(x, width, epsilon * self.gain**2)
            written = layer(block, normed * parts[f"{prefix}scale"] if parts else normed, branch_gain)
            written = block[f"{norm}2"].rms_norm(
                written, width, epsilon * branch_gain**2, lambda weight: weight * self.gain
            )
            x += written * parts[f"{prefix}gate"].op("Tanh") if parts else written
        return x

    def _attend(self, block: Module, x: Value, gain: float) -> Value:
        module, width, heads = block["attention"], self.config.dim, self.config.n_heads
        size = module.divide(width, heads, "heads")
        query, key, value = (
            split_heads(module[f"to_{n}"].linear(x, width, width, bias=False), heads, size) for n in "qkv"
        )
        query, key = (self.rotate(module[f"norm_{n}"].rms_norm(y, size, 1e-5)) for n, y in (("q", query), ("k", key)))
        attended = _times(attention(query, key, value, heads, size), gain)
        return module["to_out.0"].linear(attended, width, width, bias=False)

    def _feed_forward(self, block: Module, x: Value, gain: float) -> Value:
        module, width = block["feed_forward"], self.config.dim
        inner = int(width / 3 * 8)
        gate, up = (module[name].dense(x.reshape(-1, width), width, inner, bias=False) for name in ("w1", "w3"))
        return module["w2"].dense(silu(gate) * _times(up, gain), inner, width, bias=False).reshape(x.dims(0, 2), width)


def _times(x: Value, gain: float) -> Value:
    return x if gain == 1 else x * gain
