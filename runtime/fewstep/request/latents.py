"""The noise that pictures start from: drawn from their seeds, or given by the caller."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fewstep.errors import RequestError
from fewstep.manifest import Manifest
from fewstep.manifest.model import Latent
from fewstep.request.frames import LatentFrame
from fewstep.request.settings import Settings
from fewstep.sampling.noise import Noise

Floats = NDArray[np.float32]


class BatchNoise:
    """A batch's noise, drawn in diffusers' order. As there, the starting noise is not drawn if it is given."""

    def __init__(self, manifest: Manifest, pictures: Sequence[Settings], start: Floats | None) -> None:
        latent, first = manifest.latent, pictures[0]
        self._latent, self._shape = latent, _shape(latent, first)
        self._streams = [Noise(picture.seed) for picture in pictures]
        sampled = [name for name in first.control_image if manifest.controlnets[name].hint == "sample"]
        self.controls = {name: self._draw() for name in sampled}  # for ControlNets that sample their picture's latents
        encodes = latent.variational and reads_image(manifest, first) and not isinstance(first.image, LatentFrame)
        self.posterior = self._draw() if encodes else None  # samples the VAE's distribution for an edited picture
        self.start = self._draw() if start is None else start
        # The same for the masked image, which diffusers encodes even where no inpainting network reads it.
        encodes_masked = (encodes and first.mask_image) or (latent.variational and manifest.inpaints)
        self.masked_posterior = self._draw() if encodes_masked else None

    def __iter__(self) -> Iterator[Floats]:
        """Yield the starting noise, and then the draws of a sampler that adds noise at its steps."""
        yield self.start
        while True:
            yield _unpacked(self._latent, self._draw())

    def _draw(self) -> Floats:
        return np.stack([stream.draw(self._shape) for stream in self._streams])


def reads_image(manifest: Manifest, picture: Settings) -> bool:
    """Whether the sampler needs the image's latents. An inpainting network at full strength starts from noise alone."""
    return picture.image is not None and not (manifest.inpaints and picture.strength == 1)


def checked_latents(latents: ArrayLike, latent: Latent, pictures: Sequence[Settings]) -> Floats:
    def refusal(text: str) -> RequestError:
        return RequestError(f"latents {text}.", param="latents")

    expected = (len(pictures), *_shape(latent, pictures[0]))
    try:
        array = np.asarray(latents, np.float32)
    except (TypeError, ValueError) as error:
        raise refusal(f"is not an array of numbers ({error}); give one of shape {expected}") from error
    if latent.packed and array.ndim == 3 and array.shape[::2] == (len(pictures), latent.channels * latent.patch**2):
        array = _unpacked(latent, array.reshape(expected)) if array.size == math.prod(expected) else array
    if array.shape != expected:
        raise refusal(f"has shape {array.shape}; this number and size of pictures needs {expected}")
    if not np.isfinite(array).all():
        raise refusal("holds NaN or infinity; give finite numbers")
    return array


def _shape(latent: Latent, picture: Settings) -> tuple[int, int, int]:
    return latent.channels, picture.height // latent.scale, picture.width // latent.scale


def _unpacked(latent: Latent, noise: Floats) -> Floats:
    if not latent.packed:
        return noise
    count, channels, height, width = noise.shape
    patches = noise.reshape(count, height // latent.patch, width // latent.patch, channels, latent.patch, latent.patch)
    return patches.transpose(0, 3, 1, 4, 2, 5).reshape(noise.shape)
