"""Where the factors of run-time LoRAs lie in the inputs of a bundle's graphs."""

import math
from collections import defaultdict
from itertools import count
from typing import NamedTuple

import msgspec

from fewstep.manifest.graphs import Positive, Record

# The input with a row for each layer and a column for each rank.
SCALES = "lora_scales"


class Place(NamedTuple):
    """An entry of an input that stacks factors of one width. Each has a row for each rank."""

    input: str
    entry: int
    width: int


class Slot(NamedTuple):
    row: int  # of the scales
    down: Place
    up: Place


class EncoderLayers(Record, frozen=True):
    component: str  # its folder in the checkpoint, by which LoRAs name it
    # The layers that LoRAs train and the model does not read, as CLIP's last may be.
    unused: dict[str, tuple[Positive, ...]]


class LoraLayout(Record, frozen=True):
    rank: Positive
    # By graph and then by module, the shape of the checkpoint's weight.
    layers: dict[str, dict[str, tuple[Positive, ...]]]
    encoders: dict[str, EncoderLayers] = msgspec.field(default_factory=dict)  # the graphs that are not the denoiser's

    def slots(self, graph: str) -> dict[str, Slot]:
        entries: defaultdict[str, count[int]] = defaultdict(count)

        def place(factor: str, width: int) -> Place:
            return Place(name := f"lora_{factor}_{width}", next(entries[name]), width)

        # Sorted, since tools that rewrite JSON may reorder keys.
        return {
            module: Slot(row, place("down", math.prod(shape[1:])), place("up", shape[0]))
            for row, (module, shape) in enumerate(sorted(self.layers[graph].items()))
        }

    def stacks(self, graph: str) -> dict[str, tuple[int, int, int]]:
        """Return the shape of each input that holds factors."""
        places = (place for slot in self.slots(graph).values() for place in (slot.down, slot.up))
        return {place.input: (place.entry + 1, self.rank, place.width) for place in places}
