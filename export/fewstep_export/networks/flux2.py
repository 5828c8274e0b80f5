"""FLUX.2's transformer, as a per-request and a per-step graph. Its blocks share their modulations, and have no bias."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from fewstep.manifest.graphs import Positive
from fewstep.manifest.model import References
from fewstep_export.configs import Config, Factor
from fewstep_export.graph import FLOAT16, FLOAT32, GraphBuilder, Value, concat
from fewstep_export.layers import Module, silu, sinusoidal
from fewstep_export.modulation import Modulations
from fewstep_export.networks import EMA_OPTIONS, EVALUATIONS, ROWS
from fewstep_export.networks.flux import FP16_GAIN, TOKENS
from fewstep_export.networks.joint import BLOCK, EPSILON, FINAL, Blocks, Parts
from fewstep_export.networks.references import TakenReferences, pass_references
from fewstep_export.networks.rotary import Rotary, require_axes
from fewstep_export.networks.transformer import TransformerGraph
from fewstep_export.weights import Weights

SIDES = (1, 192)
REFERENCE_SPACING = 10
_IMAGE, _WORDS, _SINGLE = "double_stream_modulation_img", "double_stream_modulation_txt", "single_stream_modulation"


class Flux2Config(Config, frozen=True):
    ignored = EMA_OPTIONS | {"guidance_embeds"}  # klein's pipeline gives no guidance to embed

    patch_size: Literal[1] = 1
    in_channels: Positive = 128
    out_channels: Positive | None = None
    num_layers: Positive = 8
    num_single_layers: Positive = 48
    attention_head_dim: Positive = 128
    num_attention_heads: Positive = 48
    joint_attention_dim: Positive = 15360
    timestep_guidance_channels: Positive = 256
    mlp_ratio: Positive = 3
    axes_dims_rope: tuple[Positive, Positive, Positive, Positive] = (32, 32, 32, 32)
    rope_theta: Factor = 2000
    eps: Factor = EPSILON

    def __post_init__(self) -> None:
        if self.eps != EPSILON:
            raise ValueError(f"eps is {self.eps}, and fewstep implements {EPSILON}")

    @property
    def width(self) -> int:
        return self.num_attention_heads * self.attention_head_dim


def flux2(config: Flux2Config, references: References, weights: Weights, dtype: np.dtype[Any]) -> list[GraphBuilder]:
    require_axes("axes_dims_rope", config.axes_dims_rope, config.attention_head_dim)
    weights.ignore(r"time_guidance_embed\.guidance_embedder\..*")
    modulations = Modulations({_IMAGE: BLOCK, _WORDS: BLOCK, _SINGLE: BLOCK[:3], "norm_out": FINAL}, config.width)
    return [build(config, references, modulations, weights, dtype) for build in (_conditioning, _denoiser)]


def _gain(dtype: np.dtype[Any]) -> float:
    return FP16_GAIN if dtype == FLOAT16 else 1.0


def _conditioning(
    config: Flux2Config, references: References, modulations: Modulations, weights: Weights, dtype: np.dtype[Any]
) -> GraphBuilder:
    graph = GraphBuilder("conditioning", dtype, rows=ROWS, evaluations=EVALUATIONS, tokens=TOKENS)
    root, width, joint = Module(graph, weights), config.width, config.joint_attention_dim
    states = graph.take("qwen3", "hidden", ["rows", "tokens", joint], FLOAT32)
    context = root["context_embedder"].linear((states * _gain(dtype)).cast(dtype), joint, width, bias=False)
    timesteps, features = graph.input("timesteps", ["evaluations"], FLOAT32), config.timestep_guidance_channels
    embedder = root["time_guidance_embed.timestep_embedder"]
    time = embedder.embedder(sinusoidal(timesteps, features), features, width, bias=False)
    modulation = modulations.for_rows(modulations.compute(root, silu(time), bias=False), states.dims(0))
    graph.output("context", context, ["rows", "context_tokens", width])
    graph.output("modulation", modulation, ["evaluation_rows", modulations.size])
    pass_references(graph, references, config.in_channels)
    graph.checksum(context, modulation)
    return graph


def _denoiser(
    config: Flux2Config, references: References, modulations: Modulations, weights: Weights, dtype: np.dtype[Any]
) -> GraphBuilder:
    width, channels = config.width, config.in_channels
    network = TransformerGraph("denoiser", modulations, weights, dtype, channels, SIDES, context_tokens=TOKENS)
    root, latents, parts, context = network.root, network.latents, network.parts, network.take_context()

    rotary = Rotary(network.graph, config.axes_dims_rope, config.rope_theta, SIDES[1])
    taken = TakenReferences(rotary, references, channels, REFERENCE_SPACING)
    own = latents.cast(dtype).reshape(0, channels, -1).transpose(0, 2, 1)
    turns = taken.after_turns(rotary.grid(latents.dims(2), latents.dims(3)))
    rotate = rotary.rotation(turns.then(rotary.along(3, TOKENS[1]).slice(0, context.dims(1))))
    heads, size = config.num_attention_heads, config.attention_head_dim
    blocks = _GatedBlocks(
        heads, size, qk_norm=True, gain=_gain(dtype), rotate=rotate, bias=False, ratio=config.mlp_ratio
    )

    x = blocks.scaled(root["x_embedder"].linear(taken.after_patches(own), channels, width, bias=False))
    for index in range(config.num_layers):
        x, context = blocks.joint(root["transformer_blocks"][index], x, context, parts[_IMAGE], parts[_WORDS])
    x = concat([x, context], 1)
    for index in range(config.num_single_layers):
        x = blocks.parallel(root["single_transformer_blocks"][index], x, parts[_SINGLE])
    x = blocks.modulate(x.slice(1, 0, own.dims(1)), parts["norm_out"])
    return network.predict(root["proj_out"].linear(x, width, channels, bias=False).transpose(0, 2, 1))


@dataclass(frozen=True)
class _GatedBlocks(Blocks):
    """FLUX.1's blocks with SwiGLU (Shazeer 2020), `ratio` times as wide, in place of GELU."""

    ratio: int = 3

    def parallel(self, block: Module, x: Value, parts: Parts) -> Value:
        module, width, normed = block["attn"], self.width, self.modulate(x, parts).reshape(-1, self.width)
        sizes = [width] * 3 + [self.ratio * width] * 2
        *projected, gate, up = module["to_qkv_mlp_proj"].dense_parts(normed, width, sizes)
        query, key, value = (each.reshape(x.dims(0, 2), self.heads, self.head_size) for each in projected)
        query = module["norm_q"].rms_norm(query, self.head_size, EPSILON)
        key = module["norm_k"].rms_norm(key, self.head_size, EPSILON)
        attended = self.scaled(self._attend(query, key, value).reshape(-1, width))
        both = concat([attended, silu(gate) * self.scaled(up)], 1)
        return x + parts["gate"] * self._written(module["to_out"], both, 1 + self.ratio, like=x)

    def _feed_forward(self, module: Module, x: Value, parts: Parts) -> Value:
        normed = self.modulate(x, parts, "ff_").reshape(-1, self.width)
        gate, up = module["linear_in"].dense_parts(normed, self.width, [self.ratio * self.width] * 2)
        inner = silu(gate) * self.scaled(up)  # scaled first, since the product itself may pass fp16's range
        return x + parts["ff_gate"] * self._written(module["linear_out"], inner, self.ratio, like=x)

    def _written(self, module: Module, x: Value, widths: int, like: Value) -> Value:
        return module.dense(x, widths * self.width, self.width, bias=False).reshape(like.dims(0, 2), self.width)
