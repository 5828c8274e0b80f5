"""FLUX.1's ControlNets: its first few blocks, each followed by a linear layer."""

import math
from typing import Any, Literal

import numpy as np
from msgspec.structs import asdict, replace

from fewstep.manifest.adapters import ControlNet
from fewstep.manifest.graphs import Positive
from fewstep_export.controlnets.embedder import control_embedder
from fewstep_export.controlnets.source import ControlNetSource, ExportedControlNet, Json
from fewstep_export.graph import FLOAT32, Value
from fewstep_export.modulation import Modulations
from fewstep_export.networks import flux
from fewstep_export.networks.flux import PATCH, FluxConfig
from fewstep_export.networks.residuals import output_residuals
from fewstep_export.networks.unet_config import Depth

_EMBEDDER = "input_hint_block"
_EMBEDDER_WIDTHS = (16, 16, 16, 16)
_SHARED = ("in_channels", "width", "joint_attention_dim", "pooled_projection_dim")


class FluxControlNetConfig(FluxConfig, frozen=True):
    patch_size: Literal[1, 2] = 1  # type: ignore[assignment]  # 2 with an embedder, whose output is not yet in patches
    num_single_layers: Depth = 38
    num_mode: Literal[None] = None
    conditioning_embedding_channels: Positive | None = None


def flux_controlnet(source: ControlNetSource, base: FluxConfig, scale: int, dtype: np.dtype[Any]) -> ExportedControlNet:
    config = source.config("FluxControlNetModel", FluxControlNetConfig, lambda: _from_weights(source, base))
    source.require_fit(config, base, *_SHARED)
    if config.num_layers > base.num_layers or config.num_single_layers > base.num_single_layers:
        raise source.refuse("deeper than the model")
    embeds, channels = config.conditioning_embedding_channels is not None, config.in_channels // PATCH**2
    modulations = Modulations(flux.block_layout(config), config.width)
    network = flux.Transformer("controlnet", config, modulations, source.weights, dtype)
    root, blocks, residuals = network.root, network.blocks, list[Value]()
    hint = network.graph.input("hint", network.shape, dtype if embeds else FLOAT32)
    x = network.embed(root["x_embedder"], network.latents) + network.embed(root["controlnet_x_embedder"], hint)

    def tap(site: int, x: Value) -> Value:
        single = site - config.num_layers
        layer = root["controlnet_blocks"][site] if single < 0 else root["controlnet_single_blocks"][single]
        residuals.append(blocks.residual(layer, x if single < 0 else x.slice(1, 0, network.down * network.across)))
        return x

    network.run(x, tap)
    output_residuals(residuals, config.width // PATCH**2, network.latents)
    graphs = [flux.conditioning(config, modulations, source.weights, dtype), network.graph]
    if embeds:
        shape = _EMBEDDER_WIDTHS, channels, scale, flux.SIDES
        graphs.append(control_embedder(source, _EMBEDDER, *shape, dtype, lambda image: image * 2.0 - 1.0))
    # XLabs' ControlNets, which are those with an embedder, cycle through their residuals.
    joint = [at % config.num_layers for at in range(base.num_layers)]
    single = _spread(config.num_single_layers, base.num_single_layers, first=config.num_layers)
    picks = (*(joint if embeds else _spread(config.num_layers, base.num_layers)), *single)
    return ExportedControlNet(graphs, ControlNet("embedded" if embeds else "sample", picks))


def _spread(residuals: int, sites: int, first: int = 0) -> list[int | None]:
    return [first + site // math.ceil(sites / residuals) if residuals else None for site in range(sites)]


def _from_weights(source: ControlNetSource, base: FluxConfig) -> Json:
    layers = source.weights.layers
    own = replace(
        base,
        num_layers=source.count("transformer_blocks"),
        num_single_layers=source.count("single_transformer_blocks"),
        guidance_embeds="time_text_embed.guidance_embedder.linear_1" in layers,
    )
    return asdict(own) | {"conditioning_embedding_channels": layers.get(f"{_EMBEDDER}.conv_out", [None])[0]}
