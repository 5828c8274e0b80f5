"""How many pictures go through the networks together."""

from collections.abc import Callable, Sequence
from itertools import product

from fewstep.errors import RequestError
from fewstep.manifest.engines import Size, SizeRange, format_sizes
from fewstep.manifest.graphs import Ranges
from fewstep.manifest.model import Latent
from fewstep.request.settings import Settings

# Larger batches only cost memory: a GPU is full at about this many pixels.
BATCH_PIXELS = 4 * 1024 * 1024
MAX_BATCH = 16


def batch_size(profiles_of: Callable[[str], Sequence[Ranges]], latent: Latent, picture: Settings) -> int:
    """Return how many pictures like this one fit in a batch. `profiles_of` gives the shapes that a graph takes."""

    def fitting(graph: str, size: Size, piece: Size) -> list[Ranges]:
        profiles = [(_sizes(ranges, latent.scale), ranges) for ranges in profiles_of(graph)]
        if found := [ranges for sizes, ranges in profiles if piece in sizes]:
            return found
        built, wanted = format_sizes(sizes for sizes, _ in profiles), SizeRange.of(size)
        raise RequestError(
            f"The engines are for {built}, not {'the tiles of ' * (piece != size)}{wanted}. Use one of those, or run "
            f"`fewstep build --size {wanted}`.",
            param="size",
        )

    def vae_batch(graph: str, size: Size) -> int:
        pieces = _tiles(latent, size) if picture.vae_tiling else [size]
        return min(max(ranges["batch"][1] for ranges in fitting(graph, size, piece)) for piece in pieces)

    size, pixels = (picture.width, picture.height), picture.width * picture.height
    guided_pairs = max(ranges["rows"][1] for ranges in fitting("denoiser", size, size)) // 2
    for reference in picture.reference_images:
        vae_batch("image_encoder", (reference.array.shape[1], reference.array.shape[0]))
        pixels += reference.array.shape[0] * reference.array.shape[1]  # the denoiser reads these as it does its own
    return max(1, min(guided_pairs, vae_batch("decoder", size), MAX_BATCH, BATCH_PIXELS // pixels))


def _tiles(latent: Latent, size: Size) -> list[Size]:
    if max(size) <= latent.tile * latent.scale:
        return [size]
    sides = (side // latent.scale for side in size)
    widths, heights = (
        {min(latent.tile, side - at) * latent.scale for at in latent.tile_starts(side)} for side in sides
    )
    return list(product(widths, heights))


def _sizes(ranges: Ranges, scale: int) -> SizeRange:
    ends = zip(ranges["latent_width"], ranges["latent_height"], strict=True)
    return SizeRange(*((width * scale, height * scale) for width, height in ends))
