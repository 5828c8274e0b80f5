"""The input shapes that an engine is built for, from the names of its graph's dimensions."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fewstep.manifest import Graph, Manifest
from fewstep.manifest.engines import Size, SizeRange
from fewstep.manifest.graphs import Ranges
from fewstep.manifest.model import Latent
from fewstep.request.batching import BATCH_PIXELS
from fewstep.request.canvas import SIDES

# A latent, two guidance branches and one earlier output.
USUAL_TERMS = 4


class Span(NamedTuple):
    """The sizes that a dimension takes. Kernels are chosen for the usual one."""

    low: int
    usual: int
    high: int


Profile = dict[str, Span]


class Shapes(NamedTuple):
    """What decides an engine besides its graph and target. See `Engine` for the fields."""

    sizes: tuple[SizeRange, ...]
    batch: int | None
    profiles: list[Profile]

    @property
    def ranges(self) -> tuple[Ranges, ...]:
        return tuple({name: (span.low, span.high) for name, span in profile.items()} for profile in self.profiles)


def shapes_for(manifest: Manifest, name: str, graph: Graph, sizes: Sequence[Size | SizeRange], batch: int) -> Shapes:
    """Give each size, and each range of sizes, a profile of its own."""
    role, asked = manifest.wiring[name].role, tuple(map(SizeRange.of, sizes))
    dimensions = {dim for spec in graph.inputs.values() for dim in spec.shape if isinstance(dim, str)}
    free = {dim: _free_span(manifest, dim, *graph.ranges[dim]) for dim in dimensions if dim in graph.ranges}

    def profile(sizes: SizeRange | None, batch: int) -> Profile:
        spans = free | (_size_spans(sizes, manifest.latent) if sizes else {})
        if sizes:
            batch = max(1, min(batch, BATCH_PIXELS // math.prod(sizes.largest)))
        guided = manifest.is_guided(manifest.defaults.guidance_scale)
        # Even an unguided model's profile allows two rows a picture, as TensorRT-RTX leaves some attentions of a fixed
        # shape unfused. With references no shape is fixed, and the second row would take gigabytes of scratch.
        spare = manifest.guidance == "classifier_free" or "reference_tokens" not in dimensions
        rows = Span(1, 2 * batch if guided else batch, 2 * batch if spare else batch)
        # Prompts are encoded one at a time, but TensorRT-RTX fuses no causal attention whose shapes are all fixed.
        is_encoder = role in ("text_encoder", "ip_encoder")
        spans |= {"batch": Span(1, batch, batch), "rows": Span(1, 1, 2) if is_encoder else rows}
        if "terms" in spans:
            spans["stacked_rows"] = Span(*(a * b for a, b in zip(spans["terms"], spans["batch"], strict=True)))
        return {dim: spans[dim] for dim in sorted(dimensions)}

    batched = batch if profile(None, 1) != profile(None, 2) else None
    if dimensions.isdisjoint(_size_spans(asked[0], manifest.latent)):
        return Shapes((), batched, [profile(None, batch)])
    profiles = [profile(each, batch) for each in asked]
    if role in ("decoder", "image_encoder"):
        profiles += [profile(each, batch) for each in _tiles(manifest.latent, graph, asked)]
    if role == "image_encoder":
        profiles += [profile(each, 1) for each in _references(manifest, graph)]
    return Shapes(asked, batched, profiles)


def _tiles(latent: Latent, graph: Graph, sizes: Sequence[SizeRange]) -> list[SizeRange]:
    """Return the range of the VAE's tiles, if any of these sizes has tiles. Those at an edge may be of any size."""
    tile = latent.tile * latent.scale
    if not (tiled := [each.largest for each in sizes if max(each.largest) > tile]):
        return []
    width, height = (min(tile, max(sides)) for sides in zip(*tiled, strict=True))
    return [_up_to(latent, graph, width, height)]


def _references(manifest: Manifest, graph: Graph) -> list[SizeRange]:
    """Return ranges for wide and for tall reference pictures. One for both would have the scratch of a huge square."""
    if (references := manifest.editing.references) is None:
        return []
    side = math.isqrt(references.tokens) * manifest.latent.multiple
    sizes = references.sizes or [(2 * side, side)]  # any proportions up to four to one
    long, short = max(map(max, sizes)), max(map(min, sizes))
    return [_up_to(manifest.latent, graph, *size) for size in dict.fromkeys([(long, short), (short, long)])]


def _up_to(latent: Latent, graph: Graph, width: int, height: int) -> SizeRange:
    (least_width, most_width), (least_height, most_height) = (
        [cells * latent.scale for cells in graph.ranges[f"latent_{side}"]] for side in SIDES
    )
    return SizeRange((least_width, least_height), (min(width, most_width), min(height, most_height)))


def _size_spans(sizes: SizeRange, latent: Latent) -> Profile:
    """Kernels are chosen for the middle of a range."""
    spans = {}
    for side, low, high in zip(SIDES, sizes.smallest, sizes.largest, strict=True):
        spans[side] = Span(low, low + (high - low) // (2 * latent.multiple) * latent.multiple, high)
        spans[f"latent_{side}"] = Span(*(pixels // latent.scale for pixels in spans[side]))
    return spans


def _free_span(manifest: Manifest, dimension: str, low: int, high: int) -> Span:
    """Keep the whole range of a dimension that any request may change."""
    defaults = manifest.defaults
    if dimension in ("tokens", "context_tokens", "key_tokens"):
        usual = low + defaults.max_sequence_length - 1
    elif dimension in ("clip_tokens", "distinct_tokens", "reference_tokens"):
        usual = low
    else:
        usual = {"evaluations": defaults.num_inference_steps, "terms": USUAL_TERMS, "controls": 1, "residuals": 1}.get(
            dimension, high
        )
    return Span(low, max(low, min(usual, high)), high)
