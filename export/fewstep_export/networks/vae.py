"""The decoder of the KL autoencoder (Rombach et al. 2022)."""

from typing import Any, Literal

import numpy as np

from fewstep.manifest.graphs import Positive
from fewstep_export.configs import Config
from fewstep_export.graph import FLOAT32, GraphBuilder, Value
from fewstep_export.layers import Module, attention, silu, split_heads
from fewstep_export.networks import BATCH
from fewstep_export.weights import Weights

EPSILON = 1e-6


class VaeConfig(Config, frozen=True):
    ignored = frozenset({"sample_size", "force_upcast"})

    in_channels: Literal[3] = 3
    out_channels: Literal[3] = 3
    latent_channels: Positive = 4
    block_out_channels: tuple[Positive, ...] = (64,)
    down_block_types: tuple[Literal["DownEncoderBlock2D"], ...] = ()
    up_block_types: tuple[Literal["UpDecoderBlock2D"], ...] = ()
    layers_per_block: Positive = 1
    act_fn: Literal["silu", "swish"] = "silu"
    norm_num_groups: Positive = 32
    scaling_factor: float = 0.18215
    shift_factor: float | None = None
    latents_mean: Literal[None] = None
    latents_std: Literal[None] = None
    use_quant_conv: bool = True
    use_post_quant_conv: bool = True
    mid_block_add_attention: bool = True

    @property
    def scale(self) -> int:
        return 2 ** (len(self.block_out_channels) - 1)


def decoder(config: VaeConfig, weights: Weights, dtype: np.dtype[Any], sides: tuple[int, int]) -> GraphBuilder:
    """The sampler's latents to uint8 pixels, channels last."""
    graph = GraphBuilder("decoder", dtype, batch=BATCH, latent_height=sides, latent_width=sides)
    weights.ignore(r"encoder\..*|quant_conv\..*")
    latents = graph.input("latents", ["batch", config.latent_channels, "latent_height", "latent_width"], FLOAT32)
    unscaled = (latents / config.scaling_factor + (config.shift_factor or 0.0)).cast(dtype)
    image = _decode(Module(graph, weights), config, unscaled).cast(FLOAT32)
    pixels = ((image * 0.5 + 0.5).op("Clip", 0.0, 1.0) * 255.0).op("Round").transpose(0, 2, 3, 1)
    graph.output("pixels", pixels.cast(np.dtype(np.uint8)), ["batch", "height", "width", 3])
    graph.checksum(image)
    return graph


def _decode(root: Module, config: VaeConfig, x: Value) -> Value:
    if config.use_post_quant_conv:
        x = root["post_quant_conv"].conv(x, config.latent_channels, config.latent_channels, 1)
    net, groups, channels = root["decoder"], config.norm_num_groups, config.block_out_channels[-1]
    x = net["conv_in"].conv(x, config.latent_channels, channels)
    x = _resnet(net["mid_block.resnets.0"], x, channels, channels, groups)
    if config.mid_block_add_attention:
        x = _attention(net["mid_block.attentions.0"], x, channels, groups)
    x = _resnet(net["mid_block.resnets.1"], x, channels, channels, groups)
    for index, outputs in enumerate(reversed(config.block_out_channels)):
        block = net["up_blocks"][index]
        for layer in range(config.layers_per_block + 1):
            x, channels = _resnet(block["resnets"][layer], x, channels, outputs, groups), outputs
        if index < len(config.block_out_channels) - 1:
            x = block["upsamplers.0.conv"].upsampling_conv(x, channels)
    return net["conv_out"].conv(silu(net["conv_norm_out"].group_norm(x, channels, groups, EPSILON)), channels, 3)


def _resnet(module: Module, x: Value, inputs: int, outputs: int, groups: int) -> Value:
    y = module["conv1"].conv(silu(module["norm1"].group_norm(x, inputs, groups, EPSILON)), inputs, outputs)
    y = module["conv2"].conv(silu(module["norm2"].group_norm(y, outputs, groups, EPSILON)), outputs, outputs)
    return (x if inputs == outputs else module["conv_shortcut"].conv(x, inputs, outputs, 1)) + y


def _attention(module: Module, x: Value, channels: int, groups: int) -> Value:
    tokens = module["group_norm"].group_norm(x, channels, groups, EPSILON).reshape(0, channels, -1).transpose(0, 2, 1)
    query, key, value = (split_heads(module[f"to_{n}"].linear(tokens, channels, channels), 1, channels) for n in "qkv")
    attended = module["to_out.0"].linear(attention(query, key, value, 1, channels), channels, channels)
    return x + attended.transpose(0, 2, 1).reshape(x.dims(0, 4))
