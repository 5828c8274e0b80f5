"""How ControlNets reach a denoiser, whose graph is the same whichever they are and however many.

Each ControlNet gives a table of residuals, and a step joins the tables of those that run. At each of its sites the
denoiser picks one entry for each ControlNet, and adds their weighted sum. An entry has the latent's height and width,
whatever it holds, so that it brings no new dimension for an engine's profile to know.
"""

import math
from collections.abc import Sequence

from fewstep.manifest.adapters import MAX_CONTROLS
from fewstep.manifest.wiring import FromControlNets
from fewstep_export.graph import FLOAT32, INT32, GraphBuilder, Value, concat

_SIDES = ("latent_height", "latent_width")


class Residuals:
    """The inputs that a denoiser gains."""

    def __init__(self, graph: GraphBuilder, sites: int, channels: int) -> None:
        graph.ranges |= {"controls": (1, MAX_CONTROLS), "residuals": (1, MAX_CONTROLS * sites)}
        table = graph.input(
            "control_residuals", ["residuals", "rows", channels, *_SIDES], origin=FromControlNets("residuals")
        )
        self._table = table.reshape(0, 0, -1)
        self._picks = graph.input("control_picks", ["controls", sites], INT32, FromControlNets("picks"))
        scales = graph.input("control_scales", ["controls", sites, "rows"], FLOAT32, FromControlNets("scales"))
        self._scales = scales.cast(graph.dtype)

    def at(self, site: int) -> Value:
        """Return what is added at a site, with each row flat."""
        picked = self._table.op("Gather", self._picks.slice(1, site, site + 1).reshape(-1))
        scales = self._scales.slice(1, site, site + 1).transpose(0, 2, 1)
        return (picked * scales).reduce("ReduceSum", 0, keepdims=False)


def output_residuals(entries: Sequence[Value], channels: int, latents: Value) -> None:
    """End a ControlNet's graph. Each entry has `channels` values for each cell of `latents`, in any shape."""
    shaped = [entry.reshape(1, latents.dims(0), channels, latents.dims(2, 4)) for entry in entries]
    latents.graph.output("residuals", concat(shaped, 0), [len(entries), "rows", channels, *_SIDES])
    latents.graph.checksum(*entries)


def packed_channels(maps: Sequence[tuple[int, int]], sides: tuple[int, int]) -> int:
    """Return the channels of an entry that holds these feature maps, each given as its channels and its stride."""
    # Odd sides are rounded up on the way down, so a map is largest, for its picture, at some small size.
    sizes = range(sides[0], sides[1] + 1)
    return math.ceil(max(sum(width * (-(-side // stride) / side) ** 2 for width, stride in maps) for side in sizes))


def pack(maps: Sequence[Value], channels: int, latents: Value) -> Value:
    """Lay feature maps end to end in one entry."""
    flat = concat([each.reshape(0, -1) for each in maps], 1)
    spare = latents.dims(2) * latents.dims(3) * channels - flat.dims(1)
    return flat.op("Pad", flat.graph.vector(0, 0, 0, spare))


def add_packed(maps: Sequence[Value], entry: Value) -> list[Value]:
    """Add to each feature map its part of an entry from `pack`."""
    start, sums = entry.graph.vector(0), []
    for each in maps:
        stop = start + each.dims(1) * each.dims(2) * each.dims(3)
        sums.append(each + entry.slice(1, start, stop).reshape(each.dims(0, 4)))
        start = stop
    return sums
