"""The work with which diffusers makes pictures as good as each of our plans."""

import math
from collections.abc import Iterable
from itertools import product
from typing import NamedTuple

from benchmarks.harness.workloads import Workload

# How many times fewer evaluations each plan makes.
PLANS = {"half": 2, "quarter": 4}
MEASURED_STEPS = 28


class Shortcut(NamedTuple):
    """DPM++ 2M in `steps` steps, or with an `interval`, TaylorSeer after `steps` whole steps of the model's sampler."""

    steps: int
    interval: int = 0

    def __str__(self) -> str:
        if self.interval:
            return f"TaylorSeer, {self.steps} steps and then 1 in {self.interval}"
        return f"DPM++ 2M, {self.steps} steps"


# What diffusers is timed on, by mode.
Modes = dict[str, list[tuple[Workload, Shortcut | None]]]
# From `python -m benchmarks.equal_quality`: by our precision and plan, and then by each mode that can match those.
MATCHES = {
    ("fp16", "half"): {"compiled": Shortcut(10, interval=2)},
    ("fp16", "quarter"): {"compiled": Shortcut(11)},
    ("fp8", "half"): {"compiled": Shortcut(7), "compiled fp8": Shortcut(15)},
    ("fp8", "quarter"): {"compiled": Shortcut(7), "compiled fp8": Shortcut(10)},
    ("int8", "quarter"): {"eager": Shortcut(9), "bf16": Shortcut(9)},
}
SOURCE = (
    f"The peers of equal quality have the work that matches each plan's PSNR on the demo model, at {MEASURED_STEPS} "
    "guided steps (`python -m benchmarks.equal_quality`). For other numbers of steps it is only scaled."
)


def matches(precision: str, plan: str | None, steps: int) -> dict[str, Shortcut]:
    """Return each of diffusers' modes that can match a plan for a sampler of `steps` steps, with its shortcut."""
    return {
        mode: shortcut._replace(steps=math.ceil(shortcut.steps * steps / MEASURED_STEPS))
        for mode, shortcut in MATCHES.get((precision, str(plan)), {}).items()
    }


def with_matches(modes: Modes, workload: Workload, precisions: Iterable[str], plans: Iterable[str]) -> Modes:
    """Add to each mode the shortcuts with which it matches these plans at these precisions."""
    found = [matches(precision, plan, workload.steps) for precision, plan in product(precisions, plans)]
    return {
        mode: [*cases, *dict.fromkeys((workload, each[mode]) for each in found if mode in each)]
        for mode, cases in modes.items()
    }


def peer_name(mode: str, shortcut: Shortcut | None = None) -> str:
    return f"diffusers {mode}" + (f", {shortcut}" if shortcut else "")
