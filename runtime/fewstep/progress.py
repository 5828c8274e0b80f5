"""Progress bars for long work."""

import sys
from typing import Any

from tqdm import tqdm


def progress_bar(description: str, total: float | None, *, show: bool, unit: str = "step") -> "tqdm[Any]":
    """Return a bar on standard error. Quick work shows none, and a log gets an update only now and then."""
    delay, interval = (1.0, 0.1) if sys.stderr.isatty() else (10.0, 10.0)
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        unit_scale=unit == "B",
        disable=not show,
        leave=False,
        delay=delay,
        mininterval=interval,
    )
