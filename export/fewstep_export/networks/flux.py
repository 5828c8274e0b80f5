"""FLUX.1's transformer, as a per-request and a per-step graph."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from fewstep.manifest.graphs import Positive
from fewstep.manifest.model import References
from fewstep.request.text import MAX_SEQUENCE_LENGTH
from fewstep_export.configs import Config
from fewstep_export.graph import FLOAT16, FLOAT32, GraphBuilder, Value, concat
from fewstep_export.layers import Module, silu, sinusoidal
from fewstep_export.modulation import Modulations
from fewstep_export.networks import EMA_OPTIONS, EVALUATIONS, ROWS
from fewstep_export.networks.joint import BLOCK, FINAL, TIME_FEATURES, Blocks
from fewstep_export.networks.references import TakenReferences, pass_references
from fewstep_export.networks.residuals import Residuals
from fewstep_export.networks.rotary import Rotary, require_axes
from fewstep_export.networks.transformer import TransformerGraph
from fewstep_export.weights import Weights

PATCH = 2
SIDES = (PATCH, 384)
TOKENS = (1, MAX_SEQUENCE_LENGTH)
ROPE_BASE = 10_000
# The trained residual streams pass 65,504. Held at this fraction, they may reach 2 million.
FP16_GAIN = 2.0**-5


class FluxConfig(Config, frozen=True):
    ignored = EMA_OPTIONS

    patch_size: Literal[1] = 1
    in_channels: Positive = 64
    out_channels: Positive | None = None
    num_layers: Positive = 19
    num_single_layers: Positive = 38
    attention_head_dim: Positive = 128
    num_attention_heads: Positive = 24
    joint_attention_dim: Positive = 4096
    pooled_projection_dim: Positive = 768
    guidance_embeds: bool = False
    axes_dims_rope: tuple[Positive, Positive, Positive] = (16, 56, 56)

    @property
    def width(self) -> int:
        return self.num_attention_heads * self.attention_head_dim


def flux(
    config: FluxConfig,
    weights: Weights,
    dtype: np.dtype[Any],
    *,
    controlled: bool = False,
    references: References | None = None,
) -> list[GraphBuilder]:
    modulations = Modulations(block_layout(config) | {"norm_out": FINAL}, config.width)
    per_request = conditioning(config, modulations, weights, dtype)
    if references:
        pass_references(per_request, references, config.in_channels)
    network = Transformer("denoiser", config, modulations, weights, dtype, references)
    return [per_request, _denoiser(network, controlled)]


def block_layout(config: FluxConfig) -> dict[str, Sequence[str]]:
    require_axes("axes_dims_rope", config.axes_dims_rope, config.attention_head_dim)
    layout: dict[str, Sequence[str]] = {
        f"transformer_blocks.{index}.{norm}": BLOCK
        for index in range(config.num_layers)
        for norm in ("norm1", "norm1_context")
    }
    return layout | {f"single_transformer_blocks.{index}.norm": BLOCK[:3] for index in range(config.num_single_layers)}


def conditioning(config: FluxConfig, modulations: Modulations, weights: Weights, dtype: np.dtype[Any]) -> GraphBuilder:
    graph = GraphBuilder("conditioning", dtype, rows=ROWS, evaluations=EVALUATIONS, tokens=TOKENS)
    root, width, joint = Module(graph, weights), config.width, config.joint_attention_dim
    embedders, pooled = root["time_text_embed"], config.pooled_projection_dim
    context = root["context_embedder"].linear(graph.take("t5", "hidden", ["rows", "tokens", joint]), joint, width)
    prompt = embedders["text_embedder"].embedder(graph.take("clip_l", "pooled", ["rows", pooled]), pooled, width)
    if config.guidance_embeds:
        scales = sinusoidal(graph.ask("guidance", ["rows"]) * 1000.0, TIME_FEATURES)
        prompt += embedders["guidance_embedder"].embedder(scales, TIME_FEATURES, width)
    timesteps = sinusoidal(graph.input("timesteps", ["evaluations"], FLOAT32), TIME_FEATURES)
    time = embedders["timestep_embedder"].embedder(timesteps, TIME_FEATURES, width)
    modulation = modulations.compute(root, silu(time.unsqueeze(1) + prompt).reshape(-1, width))
    graph.output("context", context, ["rows", "context_tokens", width])
    graph.output("modulation", modulation, ["evaluation_rows", modulations.size])
    graph.checksum(context, modulation)
    return graph


class Transformer(TransformerGraph):
    """A per-step graph's inputs and blocks, which the denoiser and its ControlNets have in common."""

    def __init__(
        self,
        name: str,
        config: FluxConfig,
        modulations: Modulations,
        weights: Weights,
        dtype: np.dtype[Any],
        references: References | None = None,
    ) -> None:
        channels = config.in_channels // PATCH**2
        super().__init__(name, modulations, weights, dtype, channels, SIDES, context_tokens=TOKENS)
        self.config, self.context = config, self.take_context()
        self.down, self.across = self.latents.dims(2) / PATCH, self.latents.dims(3) / PATCH
        rotary = Rotary(self.graph, config.axes_dims_rope, ROPE_BASE, SIDES[1] // PATCH)
        self.references = references and TakenReferences(rotary, references, config.in_channels)
        turns = rotary.grid(self.down, self.across)
        turns = self.references.after_turns(turns) if self.references else turns
        self.blocks = Blocks(
            config.num_attention_heads,
            config.attention_head_dim,
            qk_norm=True,
            gain=FP16_GAIN if dtype == FLOAT16 else 1.0,
            rotate=rotary.rotation(turns.then(rotary.origin(self.context.dims(1)))),
        )

    def embed(self, module: Module, latents: Value) -> Value:
        """Make a token of each patch, and of each of the references'."""
        patches = latents.cast(module.graph.dtype).reshape(0, self.channels, self.down, PATCH, self.across, PATCH)
        flat = patches.transpose(0, 2, 4, 1, 3, 5).reshape(0, -1, self.config.in_channels)
        flat = self.references.after_patches(flat) if self.references else flat
        return module.linear(flat, self.config.in_channels, self.config.width)

    def run(self, x: Value, after: Callable[[int, Value], Value]) -> Value:
        """Run every block, and return the image's tokens.

        `after` is given each block's number and its stream, which holds the text too from the single blocks on.
        """
        config, blocks, parts = self.config, self.blocks, self.parts
        x, context = blocks.scaled(x), blocks.scaled(self.context)
        for index in range(config.num_layers):
            block = self.root["transformer_blocks"][index]
            last = index == config.num_layers - 1 and not config.num_single_layers
            image, words = parts[block["norm1"].name], parts[block["norm1_context"].name]
            x, context = blocks.joint(block, x, context, image, words, last=last)
            x = after(index, x)
        x = concat([x, context], 1)
        for index in range(config.num_single_layers):
            block = self.root["single_transformer_blocks"][index]
            x = after(config.num_layers + index, blocks.parallel(block, x, parts[block["norm"].name]))
        return x.slice(1, 0, self.down * self.across)


def _denoiser(network: Transformer, controlled: bool) -> GraphBuilder:
    config, root, graph = network.config, network.root, network.graph
    sites = config.num_layers + config.num_single_layers
    residuals = Residuals(graph, sites, config.width // PATCH**2) if controlled else None

    def steer(site: int, x: Value) -> Value:
        if residuals is None:
            return x
        added = residuals.at(site).reshape(0, -1, config.width)
        if site >= config.num_layers:
            added = added.op("Pad", graph.vector(0, 0, 0, 0, network.context.dims(1), 0))
        return x + added

    x = network.run(network.embed(root["x_embedder"], network.latents), steer)
    x = root["proj_out"].linear(network.blocks.modulate(x, network.parts["norm_out"]), config.width, config.in_channels)
    cells = x.reshape(0, network.down, network.across, network.channels, PATCH, PATCH).transpose(0, 3, 1, 4, 2, 5)
    return network.predict(cells)
