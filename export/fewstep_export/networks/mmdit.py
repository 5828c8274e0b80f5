"""Stable Diffusion 3's transformer (Esser et al. 2024), as a per-request and a per-step graph."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from fewstep.manifest.graphs import Positive
from fewstep.settings import MAX_SEQUENCE_LENGTH
from fewstep_export.configs import Config
from fewstep_export.graph import FLOAT32, INT32, GraphBuilder, Value, concat
from fewstep_export.layers import Module, attention, gelu_tanh, silu, sinusoidal, split_heads
from fewstep_export.modulation import Modulations, modulate
from fewstep_export.networks import EVALUATIONS, ROWS
from fewstep_export.networks.clip import ClipConfig
from fewstep_export.weights import Weights

TIME_FEATURES = 256
BLOCK = ("shift", "scale", "gate", "ff_shift", "ff_scale", "ff_gate")
DUAL_BLOCK = (*BLOCK, "dual_shift", "dual_scale", "dual_gate")
FINAL = ("scale", "shift")


class MMDiTConfig(Config, frozen=True):
    sample_size: Positive = 128
    patch_size: Positive = 2
    in_channels: Positive = 16
    out_channels: Positive | None = 16
    num_layers: Positive = 18
    attention_head_dim: Positive = 64
    num_attention_heads: Positive = 18
    joint_attention_dim: Positive = 4096
    caption_projection_dim: Positive = 1152
    pooled_projection_dim: Positive = 2048
    pos_embed_max_size: Positive = 96
    dual_attention_layers: tuple[int, ...] = ()
    qk_norm: Literal["rms_norm", None] = None

    @property
    def width(self) -> int:
        return self.num_attention_heads * self.attention_head_dim

    @property
    def latent_sides(self) -> tuple[int, int]:
        return self.patch_size, self.patch_size * self.pos_embed_max_size


class Text(NamedTuple):
    """The text encoders that feed the transformer."""

    clips: dict[str, ClipConfig]
    clip_length: int
    has_t5: bool


def mmdit(config: MMDiTConfig, text: Text, weights: Weights, dtype: np.dtype[Any]) -> list[GraphBuilder]:
    layout: dict[str, Sequence[str]] = {}
    for index in range(config.num_layers):
        layout[f"transformer_blocks.{index}.norm1"] = DUAL_BLOCK if index in config.dual_attention_layers else BLOCK
        layout[f"transformer_blocks.{index}.norm1_context"] = FINAL if index == config.num_layers - 1 else BLOCK
    modulations = Modulations(layout | {"norm_out": FINAL}, config.width)
    return [build(config, text, modulations, weights, dtype) for build in (_conditioning, _denoiser)]


def _conditioning(
    config: MMDiTConfig, text: Text, modulations: Modulations, weights: Weights, dtype: np.dtype[Any]
) -> GraphBuilder:
    graph = GraphBuilder("conditioning", dtype, rows=ROWS, evaluations=EVALUATIONS, tokens=(1, MAX_SEQUENCE_LENGTH))
    root, width, joint = Module(graph, weights), config.width, config.joint_attention_dim
    states = [
        graph.input(f"{name}_hidden", ["rows", text.clip_length, c.hidden_size]) for name, c in text.clips.items()
    ]
    pooled = [graph.input(f"{name}_pooled", ["rows", clip.projection_dim]) for name, clip in text.clips.items()]
    timesteps = graph.input("timesteps", ["evaluations"], FLOAT32)

    # Without T5, diffusers feeds tokens of zeros. They stay equal to each other, so one stands for all.
    spare = joint - sum(clip.hidden_size for clip in text.clips.values())
    tokens = concat(states, 2).op("Pad", graph.vector(0, 0, 0, 0, int(not text.has_t5), spare))
    if text.has_t5:
        tokens = concat([tokens, graph.input("t5_hidden", ["rows", "tokens", joint])], 1)
    else:
        blanks = graph.input("blank_tokens", ["tokens"], INT32) + text.clip_length
        graph.output(
            "key_index", concat([graph.constant(range(text.clip_length), INT32), blanks], 0), ["context_tokens"]
        )
    context = root["context_embedder"].linear(tokens, joint, width)

    time = _embedder(
        root["time_text_embed.timestep_embedder"], sinusoidal(timesteps, TIME_FEATURES), TIME_FEATURES, width
    )
    prompt = _embedder(root["time_text_embed.text_embedder"], concat(pooled, 1), config.pooled_projection_dim, width)
    modulation = modulations.compute(root, silu(time.unsqueeze(1) + prompt).reshape(-1, width))
    graph.output("context", context, _context_shape(config, text))
    graph.output("modulation", modulation, ["evaluation_rows", modulations.size])
    graph.checksum(context, modulation)
    return graph


def _embedder(module: Module, x: Value, inputs: int, width: int) -> Value:
    return module["linear_2"].dense(silu(module["linear_1"].dense(x, inputs, width)), width, width)


def _context_shape(config: MMDiTConfig, text: Text) -> list[int | str]:
    return ["rows", "context_tokens" if text.has_t5 else text.clip_length + 1, config.width]


def _denoiser(
    config: MMDiTConfig, text: Text, modulations: Modulations, weights: Weights, dtype: np.dtype[Any]
) -> GraphBuilder:
    sides, lengths = config.latent_sides, (text.clip_length + 1, text.clip_length + MAX_SEQUENCE_LENGTH)
    graph = GraphBuilder("denoiser", dtype, rows=ROWS, latent_height=sides, latent_width=sides, context_tokens=lengths)
    root, width, patch, channels = Module(graph, weights), config.width, config.patch_size, config.in_channels
    shape: list[int | str] = ["rows", channels, "latent_height", "latent_width"]
    latents, context = graph.input("latents", shape, FLOAT32), graph.input("context", _context_shape(config, text))
    parts = modulations.split(graph.input("modulation", ["rows", modulations.size]))
    key_index = None if text.has_t5 else graph.input("key_index", ["context_tokens"], INT32)

    patches = root["pos_embed.proj"].conv(latents.cast(dtype), channels, width, patch, stride=patch, pad=0)
    down, across = patches.dims(2), patches.dims(3)
    x = patches.reshape(0, width, -1).transpose(0, 2, 1) + _positions(root["pos_embed.pos_embed"], config, down, across)
    for index in range(config.num_layers):
        block = root["transformer_blocks"][index]
        image, words = parts[block["norm1"].name], parts[block["norm1_context"].name]
        x, context = _block(block, config, x, context, image, words, key_index)

    x = modulate(x, width, parts["norm_out"])
    cells = root["proj_out"].linear(x, width, patch * patch * channels).reshape(0, down, across, patch, patch, channels)
    graph.output("prediction", cells.transpose(0, 5, 1, 3, 2, 4).reshape(latents.dims(0, 4)).cast(FLOAT32), shape)
    return graph


def _positions(module: Module, config: MMDiTConfig, down: Value, across: Value) -> Value:
    """Crop the middle of the table of position embeddings."""
    side = config.pos_embed_max_size
    table = module.parameter([1, side * side, config.width], new_shape=[side, side, config.width])
    extent = module.graph.vector(down, across)
    corner = (module.graph.vector(side, side) - extent) / 2
    return table.op("Slice", corner, corner + extent, module.graph.vector(0, 1)).reshape(1, -1, config.width)


def _block(
    block: Module,
    config: MMDiTConfig,
    x: Value,
    context: Value,
    image: dict[str, Value],
    words: dict[str, Value],
    key_index: Value | None,
) -> tuple[Value, Value]:
    width, heads, size = config.width, config.num_attention_heads, config.attention_head_dim
    joint, tokens = block["attn"], x.dims(1)
    of_image = _project(joint, config, modulate(x, width, image), "to_{}", "norm_{}")
    of_words = _project(joint, config, modulate(context, width, words), "add_{}_proj", "norm_added_{}")
    if key_index is not None:
        of_words[1:] = [projection.op("Gather", key_index, axis=1) for projection in of_words[1:]]
    query, key, value = (concat(pair, 1) for pair in zip(of_image, of_words, strict=True))
    attended = attention(query, key, value, heads, size)

    updated = x + image["gate"] * joint["to_out.0"].linear(attended.slice(1, 0, tokens), width, width)
    if "dual_gate" in image:
        query, key, value = _project(block["attn2"], config, modulate(x, width, image, "dual_"), "to_{}", "norm_{}")
        alone = attention(query, key, value, heads, size)
        updated = updated + image["dual_gate"] * block["attn2.to_out.0"].linear(alone, width, width)
    x = _feed_forward(block["ff"], updated, width, image)
    if "gate" in words:
        context = context + words["gate"] * joint["to_add_out"].linear(attended.slice(1, tokens), width, width)
        context = _feed_forward(block["ff_context"], context, width, words)
    return x, context


def _project(module: Module, config: MMDiTConfig, x: Value, linear: str, norm: str) -> list[Value]:
    """Queries, keys and values. Their weights stay apart: TensorRT finds no 8-bit kernel for merged ones."""
    width, size = config.width, config.attention_head_dim
    projections = []
    for name in "qkv":
        heads = split_heads(module[linear.format(name)].linear(x, width, width), config.num_attention_heads, size)
        projections.append(
            module[norm.format(name)].rms_norm(heads, size, 1e-6) if config.qk_norm and name != "v" else heads
        )
    return projections


def _feed_forward(module: Module, x: Value, width: int, parts: dict[str, Value]) -> Value:
    # The activation follows the product with no reshape between them, where compilers fuse the two.
    inner = gelu_tanh(module["net.0.proj"].dense(modulate(x, width, parts, "ff_").reshape(-1, width), width, 4 * width))
    return x + parts["ff_gate"] * module["net.2"].dense(inner, 4 * width, width).reshape(x.dims(0, 2), width)
