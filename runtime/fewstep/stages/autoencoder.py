"""Between pixels and latents: the VAE, whole or in tiles."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewstep.backends.base import Tensor
from fewstep.io.images import Pixels, flattened
from fewstep.manifest import Manifest
from fewstep.manifest.model import Latent
from fewstep.manifest.wiring import FromEdit
from fewstep.request.frames import Frame, LatentFrame
from fewstep.request.latents import BatchNoise, Floats, reads_image
from fewstep.request.settings import Settings
from fewstep.stages.executor import Executor


class EncodedImages(NamedTuple):
    """The pictures that a batch edits."""

    latents: Tensor | None
    mask: Tensor | None  # 1 in the cells to repaint
    feeds: dict[str, Tensor]  # the inputs that an inpainting network takes beside its latents


class Autoencoder:
    def __init__(self, executor: Executor, manifest: Manifest) -> None:
        self._executor, self._manifest, self._latent = executor, manifest, manifest.latent

    def decode(self, latents: Tensor, pictures: Sequence[Settings]) -> list[NDArray[np.uint8]]:
        """Return each picture's pixels on the host, as rows, columns and channels."""
        return self.queue_decoding(latents, pictures)()

    def queue_decoding(self, latents: Tensor, pictures: Sequence[Settings]) -> Callable[[], list[NDArray[np.uint8]]]:
        """Start `decode`, and return the function that waits for its result. Tiles are decoded at once."""
        if self._tiles(pictures[0]):
            tiled = self._decode_tiles(latents)
            return lambda: list(map(_restored, tiled, pictures))
        pixels = self._run("decoder", {"latents": latents})["pixels"]
        return lambda: list(map(_restored, self._executor.download(pixels), pictures))

    def _decode_tiles(self, latents: Tensor) -> NDArray[np.uint8]:
        executor = self._executor
        whole = executor.download(latents)

        def decode_tile(rows: slice, columns: slice) -> Floats:
            tile = executor.backend.upload(whole[:, :, rows, columns])
            return executor.download(self._run("decoder", {"latents": tile})["image"])

        image = _tiled(decode_tile, whole.shape[2:], self._latent, self._latent.scale)
        return ((image * 0.5 + 0.5).clip(0, 1) * 255).round().astype(np.uint8).transpose(0, 2, 3, 1)

    def decode_on_device(self, latents: Tensor, pictures: Sequence[Settings]) -> Tensor:
        """Return RGB pixels on the device. Only tiles, masks and padded sizes take them through the host."""
        first = pictures[0]
        if self._tiles(first) or first.mask_image or any(p.size != (p.width, p.height) for p in pictures):
            return self._executor.backend.upload(np.stack([each[..., :3] for each in self.decode(latents, pictures)]))
        return self._run("decoder", {"latents": latents})["pixels"]

    def encode(self, pictures: Sequence[Settings], noise: BatchNoise) -> EncodedImages:
        """Encode the images of pictures that are edited. With no mask, an inpainting network repaints everything."""
        backend, scale, first = self._executor.backend, self._latent.scale, pictures[0]
        shape, inpaints = (len(pictures), first.height, first.width), self._manifest.inpaints
        latents = mask = None
        if reads_image(self._manifest, first):
            latents = self._on_device(pictures)
            if not isinstance(first.image, LatentFrame):
                latents = self._sample(
                    latents, noise.posterior, first, np.ones(shape, np.float32) if inpaints else None
                )
        if first.mask_image or inpaints:
            masks = [padded(p.mask_image.array, p) > 0 for p in pictures if p.mask_image]
            repainted = np.array(masks, np.float32) if masks else np.ones(shape, np.float32)
            mask = backend.upload(repainted[:, None, ::scale, ::scale].copy())
        if not (inpaints and mask is not None):
            return EncodedImages(latents, mask, {})
        pixels = self._on_device(pictures) if first.mask_image else backend.upload(np.zeros((*shape, 3), np.uint8))
        shown = {"mask": mask, "masked_latents": self._sample(pixels, noise.masked_posterior, first, 1 - repainted)}
        wired = self._manifest.wiring["denoiser"].inputs_from(FromEdit)
        return EncodedImages(latents, mask, {name: shown[origin.value] for name, origin in wired.items()})

    def _on_device(self, pictures: Sequence[Settings]) -> Tensor:
        backend, batches, rows = self._executor.backend, dict[str, Tensor](), []
        for picture in pictures:
            if isinstance(image := picture.image, Frame):
                if image.digest not in batches:
                    batches[image.digest] = backend.reshape(backend.from_dlpack(image.array), (-1, *image.shape))
                rows.append(backend.rows(batches[image.digest], image.row, image.row + 1))
            elif image:
                rows.append(backend.upload(padded(np.asarray(flattened(image.image, "white")), picture)[None]))
        return backend.concat(rows)

    def moments(self, cells: Tensor, picture: Settings, visible: Floats | None = None) -> Floats:
        """Return the mean of the latents of pictures, which are split into cells, and for a VAE their log variance."""
        backend = self._executor.backend

        def encode(cells: Tensor, visible: Floats | None) -> Floats:
            shape = cells.shape[0], self._latent.channels, *cells.shape[1::2]
            noise = np.zeros(shape, np.float32) if self._takes_noise else None
            return self._executor.download(self._encode(cells, noise=noise, visible=visible)["moments"])

        def encode_tile(rows: slice, columns: slice) -> Floats:
            tile = np.s_[:, rows, :, columns]
            return encode(backend.upload(whole[tile]), None if visible is None else visible[tile])

        if not self._tiles(picture):
            return encode(cells, visible)
        whole = backend.download(cells)
        return _tiled(encode_tile, whole.shape[1::2], self._latent, 1)

    def sampled(self, moments: Floats, noise: Floats | None) -> Tensor:
        """Return latents drawn by `noise`, or without it their mean."""
        mean, log_variance = np.split(moments, [self._latent.channels], axis=1)
        return self._executor.backend.upload(mean if noise is None else mean + np.exp(0.5 * log_variance) * noise)

    def _sample(self, pixels: Tensor, noise: Floats | None, picture: Settings, visible: Floats | None) -> Tensor:
        """Return the latents of pixels, which are erased where `visible` is 0. They stay on the device if they can."""
        # A cell is the pixels of one latent. Split so, a picture's axes are the latent's, as in every other graph.
        scale = self._latent.scale
        grid = pixels.shape[0], picture.height // scale, scale, picture.width // scale
        cells = self._executor.backend.reshape(pixels, (*grid, scale * 3))
        visible = None if visible is None else visible.reshape(*grid, scale)
        if self._tiles(picture) or (noise is not None and not self._takes_noise):
            return self.sampled(self.moments(cells, picture, visible), noise)
        return self._encode(cells, noise=noise, visible=visible)["moments" if noise is None else "latents"]

    def _encode(self, cells: Tensor, **arrays: Floats | None) -> dict[str, Tensor]:
        given = {name: self._executor.backend.upload(array) for name, array in arrays.items() if array is not None}
        return self._run("image_encoder", {"cells": cells} | given)

    @property
    def _takes_noise(self) -> bool:
        return "noise" in self._executor.graphs["image_encoder"].inputs  # in format 1 it does not

    def _tiles(self, picture: Settings) -> bool:
        return picture.vae_tiling and max(picture.width, picture.height) > self._latent.tile * self._latent.scale

    def _run(self, name: str, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        outputs = self._executor.run(name, inputs)
        self._executor.expect_finite([(name, outputs["checksum"])])
        return outputs


def _restored(pixels: NDArray[np.uint8], picture: Settings) -> NDArray[np.uint8]:
    """Crop an edited picture to its image's size, and put back its alpha and what lay outside the mask."""
    if not isinstance(picture.image, Pixels):
        return pixels
    image = picture.image.array
    pixels = pixels[: image.shape[0], : image.shape[1]]
    if not picture.transparent:
        image = image[..., :3]
    else:  # what a mask repaints is opaque, or painting into a hole would show nothing
        pixels = np.dstack([pixels, np.full_like(image[..., 3], 255) if picture.mask_image else image[..., 3]])
    return np.where(picture.mask_image.array[..., None], pixels, image) if picture.mask_image else pixels


def padded(array: NDArray[np.uint8], picture: Settings) -> NDArray[np.uint8]:
    margins = [(0, picture.height - array.shape[0]), (0, picture.width - array.shape[1]), (0, 0)]
    return np.pad(array, margins[: array.ndim], "edge")


def _tiled(run: Callable[[slice, slice], Floats], cells: Sequence[int], latent: Latent, scale: int) -> Floats:
    """Work on tiles that overlap by a quarter, and fade each into the ones above and to its left, as diffusers does."""
    tile, stride = latent.tile, latent.tile_starts(0).step
    core, overlap = stride * scale, (tile - stride) * scale
    bands: list[Floats] = []
    above: list[Floats] = []
    for top in latent.tile_starts(cells[0]):
        row: list[Floats] = []
        for left in latent.tile_starts(cells[1]):
            piece = np.array(run(slice(top, top + tile), slice(left, left + tile)))
            if above:
                _fade(above[len(row)].swapaxes(2, 3), piece.swapaxes(2, 3), overlap)
            if row:
                _fade(row[-1], piece, overlap)
            row.append(piece)
        bands.append(np.concatenate([piece[:, :, :core, :core] for piece in row], 3))
        above = row
    return np.concatenate(bands, 2)


def _fade(before: Floats, piece: Floats, overlap: int) -> None:
    extent = min(before.shape[3], piece.shape[3], overlap)
    ramp = np.arange(extent, dtype=np.float32) / extent
    piece[..., :extent] = before[..., -extent:] * (1 - ramp) + piece[..., :extent] * ramp
