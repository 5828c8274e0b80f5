"""The tiny autoencoder (Bohan 2023): a stand-in for the VAE at a small part of its work."""

from itertools import count
from typing import Literal

from fewstep.manifest.graphs import Positive
from fewstep_export.configs import Config, Factor
from fewstep_export.graph import Value
from fewstep_export.layers import Module


class TaesdConfig(Config, frozen=True):
    ignored = frozenset({"block_out_channels", "force_upcast", "latent_magnitude", "latent_shift"})

    in_channels: Literal[3] = 3
    out_channels: Literal[3] = 3
    latent_channels: Positive = 4
    encoder_block_out_channels: tuple[Positive, Positive, Positive, Positive] = (64, 64, 64, 64)
    decoder_block_out_channels: tuple[Positive, Positive, Positive, Positive] = (64, 64, 64, 64)
    num_encoder_blocks: tuple[Positive, Positive, Positive, Positive] = (1, 3, 3, 3)
    num_decoder_blocks: tuple[Positive, Positive, Positive, Positive] = (3, 3, 3, 1)
    act_fn: Literal["relu"] = "relu"
    upsample_fn: Literal["nearest"] = "nearest"
    upsampling_scaling_factor: Literal[2] = 2
    scaling_factor: Factor = 1.0
    shift_factor: float | None = 0.0

    @property
    def scale(self) -> int:
        return 8

    @property
    def sample_size(self) -> int:
        return 512


def decode(root: Module, config: TaesdConfig, x: Value) -> Value:
    layers, channels = (root["decoder.layers"][index] for index in count()), config.decoder_block_out_channels[0]
    x = next(layers).conv((x / 3.0).op("Tanh") * 3.0, config.latent_channels, channels).op("Relu")
    for index, blocks in enumerate(config.num_decoder_blocks):
        next(layers)  # an activation or an upsampling, which has no weights
        if index:
            x = next(layers).upsampling_conv(x, channels, bias=False)
        for _ in range(blocks):
            x = _block(next(layers), x, channels)
    return next(layers).conv(x, channels, 3) * 2.0 - 1.0


def encode(root: Module, config: TaesdConfig, x: Value) -> Value:
    layers, channels = (root["encoder.layers"][index] for index in count()), config.encoder_block_out_channels[0]
    x = next(layers).conv((x + 1.0) / 2.0, 3, channels)
    for index, blocks in enumerate(config.num_encoder_blocks):
        if index:
            x = next(layers).conv(x, channels, channels, stride=2, bias=False)
        for _ in range(blocks):
            x = _block(next(layers), x, channels)
    return next(layers).conv(x, channels, config.latent_channels)


def _block(module: Module, x: Value, channels: int) -> Value:
    y = module["conv.0"].conv(x, channels, channels).op("Relu")
    y = module["conv.2"].conv(y, channels, channels).op("Relu")
    return (module["conv.4"].conv(y, channels, channels) + x).op("Relu")
