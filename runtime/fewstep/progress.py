"""Progress bars for long work."""

from typing import Any

from tqdm import tqdm


def progress_bar(description: str, total: float | None, *, show: bool, unit: str = "step") -> "tqdm[Any]":
    """Return a bar on standard error. It appears only once the work has taken a second."""
    return tqdm(
        desc=description, total=total, unit=unit, unit_scale=unit == "B", disable=not show, leave=False, delay=1
    )
