"""The room that a bundle's graphs leave for LoRAs given at run time."""

import math
from typing import NamedTuple

from fewstep.manifest.graphs import Positive, Record

# The two inputs of a graph that has room.
FACTORS, SCALES = "lora_factors", "lora_scales"


class Slot(NamedTuple):
    """A layer's row of the scales, and its parts of the flat vector of factors. Each part has a row for each rank."""

    row: int
    down: slice
    up: slice


class LoraRoom(Record, frozen=True):
    rank: Positive
    # By graph and then by module, the shape of the checkpoint's weight.
    layers: dict[str, dict[str, tuple[Positive, ...]]]

    def slots(self, graph: str) -> dict[str, Slot]:
        slots, start = {}, 0
        # Sorted, since tools that rewrite JSON may reorder keys.
        for row, (module, shape) in enumerate(sorted(self.layers[graph].items())):
            middle = start + self.rank * math.prod(shape[1:])
            slots[module] = Slot(row, slice(start, middle), slice(middle, start := middle + self.rank * shape[0]))
        return slots
