"""Printing reports."""

import json
import os
from collections.abc import Iterable, Sequence

import click
import msgspec


def quiet_diffusers() -> None:
    """Its warnings, and transformers', are about how fewstep calls them. Call this before they are imported."""
    for library in ("DIFFUSERS", "TRANSFORMERS"):
        os.environ.setdefault(f"{library}_VERBOSITY", "error")


def print_json(report: object) -> None:
    """Print ASCII, which suits every locale and file name. JSON has no NaN or infinity, so those become null."""
    values = json.loads(json.dumps(msgspec.to_builtins(report)), parse_constant=lambda _: None)
    click.echo(json.dumps(values, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
