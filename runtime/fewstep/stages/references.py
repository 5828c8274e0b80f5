"""Reference pictures as the tokens that a denoiser reads beside the image's."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewstep.backends.base import Backend
from fewstep.manifest import Manifest
from fewstep.manifest.wiring import RequestValue
from fewstep.request.settings import Settings
from fewstep.stages.autoencoder import Autoencoder


def encode_references(
    manifest: Manifest, autoencoder: Autoencoder, backend: Backend, pictures: Sequence[Settings]
) -> dict[RequestValue, NDArray[Any]]:
    """Return the tokens for each picture and then for its unconditional branch, and the positions that all share.

    A position is the number of a reference, from 1, and a row and a column. Both end in a spare token, so that
    they are not empty when there are no references.
    """
    if manifest.editing.references is None:
        return {}
    latent, patch = manifest.latent, manifest.latent.patch
    tokens, spare = {}, np.zeros((1, latent.channels * patch**2), np.float32)
    for pixels in {pixels for picture in pictures for pixels in picture.reference_images}:
        height, width = (side // latent.scale for side in pixels.array.shape[:2])
        cells = backend.upload(pixels.array.reshape(1, height, latent.scale, width, -1))
        mean = autoencoder.moments(cells, pictures[0].at_size_of(pixels))[0, : latent.channels]
        patches = mean.reshape(latent.channels, height // patch, patch, width // patch, patch)
        tokens[pixels] = patches.transpose(1, 3, 0, 2, 4).reshape(-1, spare.size)
    rows = [np.concatenate([*(tokens[pixels] for pixels in picture.reference_images), spare]) for picture in pictures]
    positions = [
        np.indices([1, *(side // latent.multiple for side in pixels.array.shape[:2])]).reshape(3, -1).T
        + np.array([number, 0, 0])
        for number, pixels in enumerate(pictures[0].reference_images, 1)
    ]
    return {"references": np.stack(rows * 2), "reference_positions": np.concatenate([*positions, [[0, 0, 0]]])}
