"""The KL autoencoder (Rombach et al. 2022)."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from fewstep.manifest.graphs import Positive
from fewstep_export.configs import Config, Factor
from fewstep_export.graph import FLOAT16, Value
from fewstep_export.layers import Module, silu
from fewstep_export.networks import EMA_OPTIONS, Widths
from fewstep_export.networks.spatial_attention import spatial_attention

EPSILON = 1e-6
# SDXL's VAE reaches 500,000. Every path out of the residual stream starts with a norm, so the stream can be held at
# this fraction of its size, and so reach 4 million, by changing only weights and epsilons.
FP16_GAIN = 2.0**-6


class VaeConfig(Config, frozen=True):
    ignored = EMA_OPTIONS

    sample_size: Positive = 32
    force_upcast: bool = True  # False promises that the VAE stays in fp16's range
    in_channels: Literal[3] = 3
    out_channels: Literal[3] = 3
    latent_channels: Positive = 4
    block_out_channels: Widths = (64,)
    down_block_types: tuple[Literal["DownEncoderBlock2D"], ...] = ()
    up_block_types: tuple[Literal["UpDecoderBlock2D"], ...] = ()
    layers_per_block: Positive = 1
    act_fn: Literal["silu", "swish"] = "silu"
    norm_num_groups: Positive = 32
    scaling_factor: Factor = 0.18215
    shift_factor: float | None = None
    latents_mean: tuple[float, ...] | None = None  # for each channel
    latents_std: tuple[Factor, ...] | None = None
    use_quant_conv: bool = True
    use_post_quant_conv: bool = True
    mid_block_add_attention: bool = True

    def __post_init__(self) -> None:
        if {len(values or ()) for values in (self.latents_mean, self.latents_std)} not in ({0}, {self.latent_channels}):
            raise ValueError(f"latents_mean and latents_std must each have {self.latent_channels} values, or none")

    @property
    def scale(self) -> int:
        return 2 ** (len(self.block_out_channels) - 1)


def decode(root: Module, config: VaeConfig, x: Value) -> Value:
    if config.use_post_quant_conv:
        x = root["post_quant_conv"].conv(x, config.latent_channels, config.latent_channels, 1)
    net, stream, channels = root["decoder"], _stream(config, x), config.block_out_channels[-1]
    x = stream.middle(net["mid_block"], stream.write(net["conv_in"], x, config.latent_channels, channels), channels)
    for index, outputs in enumerate(reversed(config.block_out_channels)):
        block = net["up_blocks"][index]
        for layer in range(config.layers_per_block + 1):
            x, channels = stream.resnet(block["resnets"][layer], x, channels, outputs), outputs
        if index < len(config.block_out_channels) - 1:
            x = block["upsamplers.0.conv"].upsampling_conv(x, channels, on_bias=stream.scaled)
    return net["conv_out"].conv(silu(stream.read(net["conv_norm_out"], x, channels)), channels, 3)


def encode(root: Module, config: VaeConfig, x: Value) -> Value:
    """Return the mean and the log variance of the latents, one after the other."""
    net, stream, channels = root["encoder"], _stream(config, x), config.block_out_channels[0]
    x = stream.write(net["conv_in"], x, 3, channels)
    for index, outputs in enumerate(config.block_out_channels):
        block = net["down_blocks"][index]
        for layer in range(config.layers_per_block):
            x, channels = stream.resnet(block["resnets"][layer], x, channels, outputs), outputs
        if index < len(config.block_out_channels) - 1:
            halve = block["downsamplers.0.conv"]
            x = halve.conv(x, channels, channels, stride=2, pads=[0, 0, 1, 1], on_bias=stream.scaled)
    x, moments = stream.middle(net["mid_block"], x, channels), 2 * config.latent_channels
    x = net["conv_out"].conv(silu(stream.read(net["conv_norm_out"], x, channels)), channels, moments)
    return root["quant_conv"].conv(x, moments, moments, 1) if config.use_quant_conv else x


@dataclass(frozen=True)
class _Stream:
    """The layers on a residual stream that is held at `gain` times its true values."""

    config: VaeConfig
    gain: float

    def scaled(self, array: NDArray[np.float32]) -> NDArray[np.float32]:
        return array * np.float32(self.gain)

    def read(self, norm: Module, x: Value, channels: int) -> Value:
        return norm.group_norm(x, channels, self.config.norm_num_groups, EPSILON * self.gain**2)

    def write(self, conv: Module, x: Value, inputs: int, outputs: int) -> Value:
        return conv.conv(x, inputs, outputs, on_weight=self.scaled, on_bias=self.scaled)

    def resnet(self, module: Module, x: Value, inputs: int, outputs: int) -> Value:
        y = self.write(module["conv1"], silu(self.read(module["norm1"], x, inputs)), inputs, outputs)
        y = self.write(module["conv2"], silu(self.read(module["norm2"], y, outputs)), outputs, outputs)
        return (
            x if inputs == outputs else module["conv_shortcut"].conv(x, inputs, outputs, 1, on_bias=self.scaled)
        ) + y

    def middle(self, block: Module, x: Value, channels: int) -> Value:
        x = self.resnet(block["resnets.0"], x, channels, channels)
        if self.config.mid_block_add_attention:
            normed = self.read(block["attentions.0.group_norm"], x, channels)
            x = spatial_attention(block["attentions.0"], x, normed, channels, on_output=self.scaled)
        return self.resnet(block["resnets.1"], x, channels, channels)


def _stream(config: VaeConfig, x: Value) -> _Stream:
    return _Stream(config, FP16_GAIN if x.dtype == FLOAT16 and config.force_upcast else 1.0)
