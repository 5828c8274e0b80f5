"""How close each network comes to the end of fp16's range."""

from collections.abc import Mapping
from typing import Literal

import msgspec
import numpy as np

FP16_MAX = float(np.finfo(np.float16).max)
# Other prompts, sizes and guidance scales reach further than those that were run.
MARGIN = 4


class Peak(msgspec.Struct, frozen=True):
    layer: str  # the value is this layer's output, or the stream just after it
    value: float


class Ranges(msgspec.Struct, frozen=True):
    peaks: dict[str, Peak]  # each network's largest value
    near_overflow: list[str]  # the networks with too little margin in fp16
    export_precision: Literal["fp16", "bf16"]


def summarize_ranges(peaks: Mapping[str, Mapping[str, float]]) -> Ranges:
    largest = {name: Peak(*max(found.items(), key=lambda item: item[1])) for name, found in peaks.items() if found}
    near = [name for name, peak in largest.items() if peak.value * MARGIN > FP16_MAX]
    return Ranges(largest, near, "bf16" if near else "fp16")
