"""The graphs between pixels and the sampler's latents, around any kind of autoencoder, or none."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fewstep_export.graph import FLOAT32, GraphBuilder, Value, concat
from fewstep_export.layers import Module
from fewstep_export.networks import BATCH, flux2_vae, taesd, vae
from fewstep_export.weights import Weights

UINT8 = np.dtype(np.uint8)


class NoAutoencoder(NamedTuple):
    """In pixel space, a latent is the picture itself, from -1 to 1."""

    sample_size: int
    latent_channels: int = 3
    scale: int = 1
    scaling_factor: float = 1.0
    shift_factor: None = None


AutoencoderConfig = vae.VaeConfig | taesd.TaesdConfig | flux2_vae.Folded | NoAutoencoder
Coder = Callable[[Module, Any, Value], Value]
# The encoder and the decoder of each kind.
_CODERS: dict[type, tuple[Coder, Coder]] = {
    vae.VaeConfig: (vae.encode, vae.decode),
    taesd.TaesdConfig: (taesd.encode, taesd.decode),
    flux2_vae.Folded: (flux2_vae.encode, flux2_vae.decode),
    NoAutoencoder: (lambda _root, _config, x: x,) * 2,
}


def decoder(config: AutoencoderConfig, weights: Weights, dtype: np.dtype[Any], sides: tuple[int, int]) -> GraphBuilder:
    """Latents to uint8 pixels, channels last, and to the unrounded image that tiles are blended in."""
    graph = GraphBuilder("decoder", dtype, batch=BATCH, latent_height=sides, latent_width=sides)
    latents = graph.input("latents", ["batch", config.latent_channels, "latent_height", "latent_width"], FLOAT32)
    factor, shift = _normalization(config)
    x = (latents / graph.constant(factor, FLOAT32) + graph.constant(shift, FLOAT32)).cast(dtype)
    image = _CODERS[type(config)][1](Module(graph, weights), config, x).cast(FLOAT32)
    pixels = ((image * 0.5 + 0.5).op("Clip", 0.0, 1.0) * 255.0).op("Round").transpose(0, 2, 3, 1)
    graph.output("pixels", pixels.cast(UINT8), ["batch", "height", "width", 3])
    graph.output("image", image, ["batch", 3, "height", "width"])
    graph.checksum(image)
    return graph


def image_encoder(
    config: AutoencoderConfig, weights: Weights, dtype: np.dtype[Any], sides: tuple[int, int], *, erases: bool
) -> GraphBuilder:
    """Pixels, split by latent cell, to the latents' mean and then, for a VAE, their log variance and a sample.

    One that `erases` turns pixels mid-grey for an inpainting network. The caller cannot: that lies between two bytes.
    """
    graph = GraphBuilder("image_encoder", dtype, batch=BATCH, latent_height=sides, latent_width=sides)
    scale, channels = config.scale, config.latent_channels
    cells = graph.input("cells", ["batch", "latent_height", scale, "latent_width", scale * 3], UINT8).cast(FLOAT32)
    image = (cells / 255.0 * 2.0 - 1.0).cast(dtype).reshape(0, cells.dims(1) * scale, -1, 3).transpose(0, 3, 1, 2)
    if erases:
        visible = graph.input("visible", ["batch", "latent_height", scale, "latent_width", scale], FLOAT32)
        image *= visible.cast(dtype).reshape(0, 1, image.dims(2, 4))
    x = _CODERS[type(config)][0](Module(graph, weights), config, image).cast(FLOAT32)
    factor, shift = _normalization(config)
    parts = [(x.slice(1, 0, channels) - graph.constant(shift, FLOAT32)) * graph.constant(factor, FLOAT32)]
    if isinstance(config, vae.VaeConfig):
        parts.append(x.slice(1, channels).op("Clip", -30.0, 20.0) + graph.constant(2 * np.log(factor), FLOAT32))
    graph.output("moments", concat(parts, 1), ["batch", len(parts) * channels, "latent_height", "latent_width"])
    if isinstance(config, vae.VaeConfig):
        shape: list[int | str] = ["batch", channels, "latent_height", "latent_width"]
        graph.output("latents", parts[0] + (parts[1] * 0.5).op("Exp") * graph.input("noise", shape, FLOAT32), shape)
    graph.checksum(x)
    return graph


def _normalization(config: AutoencoderConfig) -> tuple[Any, Any]:
    """The sampler's latents are the autoencoder's, less the second of these and times the first."""
    if isinstance(config, vae.VaeConfig) and config.latents_mean and config.latents_std:
        mean, deviation = np.reshape([config.latents_mean, config.latents_std], (2, 1, -1, 1, 1))
        return config.scaling_factor / deviation, mean
    return config.scaling_factor, config.shift_factor or 0.0
