"""Stable Diffusion 3's transformer (Esser et al. 2024), as a per-request and a per-step graph."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from fewstep.manifest.graphs import Positive, Ranges
from fewstep.request.text import MAX_SEQUENCE_LENGTH
from fewstep_export.configs import Config
from fewstep_export.graph import FLOAT32, INT32, GraphBuilder, Value, concat
from fewstep_export.layers import Module, silu, sinusoidal
from fewstep_export.modulation import Modulations
from fewstep_export.networks import BATCH, EMA_OPTIONS, EVALUATIONS, ROWS
from fewstep_export.networks.clip import ClipConfig, chunked_lengths
from fewstep_export.networks.joint import BLOCK, DUAL_BLOCK, FINAL, TIME_FEATURES, Blocks
from fewstep_export.networks.residuals import Residuals
from fewstep_export.networks.transformer import TransformerGraph
from fewstep_export.weights import Weights


class MMDiTConfig(Config, frozen=True):
    ignored = EMA_OPTIONS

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
    time_cond_proj_dim: Positive | None = None  # not in diffusers: a LoRA from `fewstep distill` sets it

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


def mmdit(
    config: MMDiTConfig, text: Text, weights: Weights, dtype: np.dtype[Any], *, controlled: bool = False
) -> list[GraphBuilder]:
    final = {f"transformer_blocks.{config.num_layers - 1}.norm1_context": FINAL, "norm_out": FINAL}
    modulations = Modulations(block_layout(config) | final, config.width)
    return [
        conditioning(config, text, modulations, weights, dtype),
        _denoiser(Transformer("denoiser", config, text, modulations, weights, dtype), controlled),
        _skip_layers(config, modulations, dtype),
    ]


def block_layout(config: MMDiTConfig) -> dict[str, Sequence[str]]:
    layout: dict[str, Sequence[str]] = {}
    for index in range(config.num_layers):
        layout[f"transformer_blocks.{index}.norm1"] = DUAL_BLOCK if index in config.dual_attention_layers else BLOCK
        layout[f"transformer_blocks.{index}.norm1_context"] = BLOCK
    return layout


def conditioning(
    config: MMDiTConfig,
    text: Text,
    modulations: Modulations,
    weights: Weights,
    dtype: np.dtype[Any],
    *,
    words: bool = True,
    pooled: bool = True,
) -> GraphBuilder:
    """Some ControlNets do not read the prompt's `words`, and others read zeros for its `pooled` summary."""
    lengths = {"clip_tokens": chunked_lengths(text.clip_length), "tokens": (1, MAX_SEQUENCE_LENGTH)}
    graph = GraphBuilder("conditioning", dtype, rows=ROWS, evaluations=EVALUATIONS, **lengths)
    root, width, clips = Module(graph, weights), config.width, text.clips.items()
    states = [graph.take(name, "hidden", ["rows", "clip_tokens", clip.hidden_size]) for name, clip in clips if words]
    summaries = [graph.take(name, "pooled", ["rows", clip.projection_dim]) for name, clip in clips]
    timesteps = graph.input("timesteps", ["evaluations"], FLOAT32)
    outputs = [_context(root, config, text, states)] if words else []

    embedders = root["time_text_embed"]
    time, columns = sinusoidal(timesteps, TIME_FEATURES), graph.vector(1)
    if size := config.time_cond_proj_dim:
        guidance = embedders["timestep_embedder"].guidance_embedding(size, TIME_FEATURES)
        time, columns = (time.unsqueeze(1) + guidance).reshape(-1, TIME_FEATURES), guidance.dims(0)
    time = embedders["timestep_embedder"].embedder(time, TIME_FEATURES, width).reshape(-1, columns, width)
    summary = concat(summaries, 1) if pooled else concat(summaries, 1) * 0.0
    prompt = embedders["text_embedder"].embedder(summary, config.pooled_projection_dim, width)
    modulation = modulations.compute(root, silu(time + prompt).reshape(-1, width))
    graph.output("modulation", modulation, ["evaluation_rows", modulations.size])
    graph.checksum(*outputs, modulation)
    return graph


def _context(root: Module, config: MMDiTConfig, text: Text, states: Sequence[Value]) -> Value:
    graph, joint = root.graph, config.joint_attention_dim
    # Without T5, diffusers feeds tokens of zeros. They stay equal to each other, so one stands for all.
    spare = joint - sum(clip.hidden_size for clip in text.clips.values())
    tokens = concat(states, 2).op("Pad", graph.vector(0, 0, 0, 0, int(not text.has_t5), spare))
    if text.has_t5:
        tokens = concat([tokens, graph.take("t5", "hidden", ["rows", "tokens", joint])], 1)
    else:
        count = states[0].dims(1)
        own = graph.constant(range(graph.ranges["clip_tokens"][1]), INT32).slice(0, 0, count)
        blanks = graph.ask("blank_tokens", ["tokens"], INT32) + count.cast(INT32)
        graph.output("key_index", concat([own, blanks], 0), ["context_tokens"])
    context = root["context_embedder"].linear(tokens, joint, config.width)
    graph.output("context", context, ["rows", _context_length(text), config.width])
    return context


def _context_length(text: Text) -> str:
    return "context_tokens" if text.has_t5 else "distinct_tokens"


class Transformer(TransformerGraph):
    """A per-step graph's inputs and blocks, which the denoiser and its ControlNets have in common."""

    def __init__(
        self,
        name: str,
        config: MMDiTConfig,
        text: Text | None,
        modulations: Modulations,
        weights: Weights,
        dtype: np.dtype[Any],
    ) -> None:
        lengths = _context_ranges(text)
        super().__init__(name, modulations, weights, dtype, config.in_channels, config.latent_sides, **lengths)
        self.config, graph = config, self.graph
        self._context = self.take_context(_context_length(text)) if text else None
        repeats_keys = text and not text.has_t5
        self._key_index = graph.take("conditioning", "key_index", ["context_tokens"], INT32) if repeats_keys else None
        self.blocks = Blocks(config.num_attention_heads, config.attention_head_dim, qk_norm=config.qk_norm is not None)

    def embed(self, root: Module) -> Value:
        """Make a token of each of the latents' patches, with its position."""
        patches = self._convolve(root["pos_embed.proj"], self.latents)
        self.grid = patches.dims(2), patches.dims(3)
        return _tokens(patches, self.config) + _positions(root["pos_embed.pos_embed"], self.config, *self.grid)

    def patches(self, module: Module, latents: Value) -> Value:
        return _tokens(self._convolve(module, latents), self.config)

    def block(self, block: Module, x: Value, *, last: bool) -> Value:
        image = self.parts[block["norm1"].name]
        if self._context is None:
            return self.blocks.single(block, x, image)
        words = self.parts[block["norm1_context"].name]
        x, self._context = self.blocks.joint(block, x, self._context, image, words, self._key_index, last=last)
        return x

    def _convolve(self, module: Module, latents: Value) -> Value:
        config, patch = self.config, self.config.patch_size
        x = latents.cast(module.graph.dtype)
        return module.conv(x, config.in_channels, config.width, patch, stride=patch, pads=[0] * 4)


def _context_ranges(text: Text | None) -> Ranges:
    if text is None:
        return {}
    fewest, most = chunked_lengths(text.clip_length)
    lengths = {"context_tokens": (fewest + 1, most + MAX_SEQUENCE_LENGTH)}
    return lengths | ({} if text.has_t5 else {"distinct_tokens": (fewest + 1, most + 1)})


def _tokens(patches: Value, config: MMDiTConfig) -> Value:
    return patches.reshape(0, config.width, -1).transpose(0, 2, 1)


def _denoiser(network: Transformer, controlled: bool) -> GraphBuilder:
    config, root, graph = network.config, network.root, network.graph
    width, patch, channels = config.width, config.patch_size, config.in_channels
    residuals = Residuals(graph, config.num_layers, width // patch**2) if controlled else None
    x = network.embed(root)
    for index in range(config.num_layers):
        last = index == config.num_layers - 1
        x = network.block(root["transformer_blocks"][index], x, last=last)
        if residuals and not last:
            x += residuals.at(index).reshape(0, -1, width)

    x = network.blocks.modulate(x, network.parts["norm_out"])
    cells = (
        root["proj_out"].linear(x, width, patch * patch * channels).reshape(0, *network.grid, patch, patch, channels)
    )
    return network.predict(cells.transpose(0, 5, 1, 3, 2, 4))


def _positions(module: Module, config: MMDiTConfig, down: Value, across: Value) -> Value:
    """Crop the middle of the table of position embeddings."""
    side = config.pos_embed_max_size
    table = module.parameter([1, side * side, config.width], new_shape=[side, side, config.width])
    extent = module.graph.vector(down, across)
    corner = (module.graph.vector(side, side) - extent) / 2
    return table.op("Slice", corner, corner + extent, module.graph.vector(0, 1)).reshape(1, -1, config.width)


def _skip_layers(config: MMDiTConfig, modulations: Modulations, dtype: np.dtype[Any]) -> GraphBuilder:
    """Skip-layer guidance runs the same denoiser on this graph's modulation."""
    graph = GraphBuilder("skip_layers", dtype, batch=BATCH)
    modulation = graph.take("conditioning", "modulation", ["batch", modulations.size])
    kept = graph.input("kept", ["batch", config.num_layers], FLOAT32)
    layers = [f"transformer_blocks.{index}" for index in range(config.num_layers)]
    graph.output("gated", modulations.without_gates(modulation, kept, layers), ["batch", modulations.size])
    return graph
