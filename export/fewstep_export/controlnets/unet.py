"""The ControlNets of Stable Diffusion and SDXL: a UNet's down blocks, with a 1x1 convolution on each skip."""

from typing import Any, Literal

import numpy as np
from msgspec.structs import asdict, replace

from fewstep.manifest.adapters import ControlNet
from fewstep_export.controlnets.embedder import control_embedder
from fewstep_export.controlnets.source import ControlNetSource, ExportedControlNet, Json
from fewstep_export.graph import Value, concat
from fewstep_export.networks import Widths
from fewstep_export.networks.residuals import output_residuals, pack, packed_channels
from fewstep_export.networks.unet import SIDES, Text, UNet
from fewstep_export.networks.unet_config import PerBlock, UNetConfig

_EMBEDDER = "controlnet_cond_embedding"


class ControlNetConfig(UNetConfig, frozen=True):
    in_channels: Literal[4] = 4
    conditioning_channels: Literal[3] = 3
    conditioning_embedding_out_channels: Widths = (16, 32, 96, 256)
    controlnet_conditioning_channel_order: Literal["rgb", "bgr"] = "rgb"
    global_pool_conditions: bool = False
    num_attention_heads: PerBlock | None = None  # type: ignore[assignment]  # a UNet's config may not set it


def unet_controlnet(
    source: ControlNetSource, base: UNetConfig, text: Text, scale: int, dtype: np.dtype[Any]
) -> ExportedControlNet:
    config = source.config("ControlNetModel", ControlNetConfig, lambda: _from_weights(source, base))
    if config.global_pool_conditions:
        raise source.refuse("one with global_pool_conditions, and so needs guess mode")
    source.require_fit(config, base, "block_out_channels", "cross_attention_dim", "addition_embed_type")
    config = replace(
        config,
        attention_head_dim=config.num_attention_heads or config.attention_head_dim,
        up_block_types=("UpBlock2D",) * len(config.block_out_channels),
    )
    network = UNet("controlnet", config, text, source.weights, dtype)
    root, skips, width = network.root, network.body.skips, config.block_out_channels[0]
    source.require_equal("skip connections", skips, UNet("denoiser", base, text, source.weights, dtype).body.skips)

    hint = root.graph.input("hint", ["rows", width, "latent_height", "latent_width"])
    maps = network.body.descend(
        root, root["conv_in"].conv(network.latents.cast(dtype), config.in_channels, width) + hint
    )
    layers = [*(root["controlnet_down_blocks"][at] for at in range(len(maps) - 1)), root["controlnet_mid_block"]]
    residuals = [layer.conv(x, size, size, 1) for layer, x, (size, _) in zip(layers, maps, skips, strict=True)]
    channels = packed_channels(skips, SIDES)
    output_residuals([pack(residuals, channels, network.latents)], channels, network.latents)

    def prepare(image: Value) -> Value:
        flips = config.controlnet_conditioning_channel_order == "bgr"
        return concat([image.slice(1, at, at + 1) for at in (2, 1, 0)], 1) if flips else image

    widths = config.conditioning_embedding_out_channels
    embedder = control_embedder(source, _EMBEDDER, widths, width, scale, SIDES, dtype, prepare)
    return ExportedControlNet([network.conditioning(), root.graph, embedder], ControlNet("embedded", (0,)))


def _from_weights(source: ControlNetSource, base: UNetConfig) -> Json:
    """A ControlNet copies the model's down blocks, though a small one has fewer transformers in them."""
    layers, count = source.weights.layers, len(base.block_out_channels)
    depths = [source.count(f"down_blocks.{at}.attentions.0.transformer_blocks") for at in range(count)]
    middle = source.count("mid_block.attentions.0.transformer_blocks")
    convolutions = ["conv_in", *(f"blocks.{at}" for at in range(1, source.count(f"{_EMBEDDER}.blocks"), 2))]
    own = replace(base, in_channels=4, time_cond_proj_dim=None, reverse_transformer_layers_per_block=None)
    return asdict(own) | {
        "down_block_types": ["CrossAttnDownBlock2D" if depth else "DownBlock2D" for depth in depths],
        "mid_block_type": "UNetMidBlock2DCrossAttn" if middle else "UNetMidBlock2D",
        "transformer_layers_per_block": [*depths[:-1], depths[-1] or middle],
        "conditioning_embedding_out_channels": [layers.get(f"{_EMBEDDER}.{name}", [1])[0] for name in convolutions],
        "addition_embed_type": "text_time" if "add_embedding.linear_1" in layers else None,
    }
