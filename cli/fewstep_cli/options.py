"""Arguments and options that several commands share."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import MISSING
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import click

from fewstep.backends import BACKENDS
from fewstep.errors import how_to_install
from fewstep.manifest.engines import SizeRange
from fewstep.manifest.model import Defaults
from fewstep.request.adapters import STEERING_OPTIONS
from fewstep.request.sampling import MAX_STEPS
from fewstep.request.settings import OPTIONS

PRECISIONS = ("fp16", "bf16", "fp32", "int8", "fp8")
_SAMPLING = [name for name in Defaults.__struct_fields__ if OPTIONS[name].flag]


def size(value: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"\s*(\d{1,9})\s*(?:[x\u00d7]\s*(\d{1,9}))?\s*", value, re.IGNORECASE)):
        raise ValueError(f"{value!r} is not a size; write WIDTHxHEIGHT, as in 1024x768.")
    return int(match[1]), int(match[2] or match[1])


def size_range(value: str) -> SizeRange:
    ends = value.split(":")
    if len(ends) > 2 or not all(ends):
        raise ValueError(f"{value!r} is not a size or a range; write it as in 1024x768 or 768x768:1344x1344.")
    return SizeRange(size(ends[0]), size(ends[-1]))


class NumberRange(NamedTuple):
    first: float
    last: float

    def __repr__(self) -> str:
        """The library's messages then show it as it was typed."""
        return ":".join(f"{end:g}" for end in dict.fromkeys(self))


def number_range(value: str) -> NumberRange:
    ends = numbers(float, ":", "7 or 3:9")(value)
    if len(ends) > 2:
        raise ValueError(f"{value!r} has more than two ends; write it as in 7 or 3:9.")
    if ends[0] > ends[-1]:
        raise ValueError(f"{value!r} is backwards; give the least scale and then the greatest.")
    return NumberRange(ends[0], ends[-1])


def numbers(kind: Callable[[str], float], separator: str, example: str) -> Callable[[str], list[float]]:
    def parse(value: str) -> list[float]:
        try:
            return [kind(number) for number in value.split(separator)]
        except ValueError:
            raise ValueError(f"{value!r} cannot be read; write it as in {example}.") from None

    return parse


# How click reads each type that an option may have, and what its help calls the value.
_TYPES: dict[str, tuple[Any, str]] = {
    "str": (str, "TEXT"),
    "int": (int, "N"),
    "float": (float, "X"),
    "Sequence[int]": (numbers(int, ",", "7,8,9"), "N,N,..."),
    "Sequence[float]": (numbers(float, ",", "1,0.6,0.3"), "X,X,..."),
    "ImageSource": (click.Path(exists=True, dir_okay=False, path_type=Path), "FILE"),
}


class Decorator(Protocol):
    """Adds options to a command, and keeps its type."""

    def __call__[F: Callable[..., Any]](self, command: F, /) -> F: ...


def combined(*decorators: Callable[[Any], Any]) -> Decorator:
    def apply[F: Callable[..., Any]](function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


# It stays text, since as a path ./owner/name would read as a Hub id.
bundle_argument = click.argument("bundle", type=click.Path())
trust_option = click.option("--trust", metavar="OWNER", help="Use the engines of this owner's bundle on the Hub.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
plan_option = click.option("--plan", metavar="NAME", help="A plan, or '' for none.  [default: as optimized, or none]")
exact_option = click.option("--exact", is_flag=True, help="Run as exported and with no plan, whatever optimize chose.")
prompts_option = click.option(
    "--prompts",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Prompts like your own: one on each line, or as .json, .jsonl or .csv.  [default: fewstep's own]",
)
device_options = combined(
    click.option("--device", metavar="cpu|cuda[:N]", help="Where it runs.  [default: the first GPU, if there is one]"),
    click.option("--low-memory", is_flag=True, help="Hold one network in memory at a time."),
)
backend_options = combined(
    click.option(
        "--backend", type=click.Choice(BACKENDS), default="auto", show_default=True, help="What runs the model."
    ),
    device_options,
)


def precision_option(default: str = "as optimized, or as exported") -> Decorator:
    description = f"Which of the bundle's precisions.  [default: {default}]"
    return click.option("--precision", type=click.Choice(PRECISIONS), help=description)


# The keywords of `fewstep.load`.
load_options = combined(backend_options, precision_option(), plan_option, exact_option, trust_option)


def request_option(name: str, whose: str = "the bundle's") -> Decorator:
    """The command-line form of one of the library's options."""
    option = OPTIONS[name]
    default = whose if name in Defaults.__struct_fields__ else option.default
    text = option.help + ("" if default in (MISSING, None, False, ()) else f"  [default: {default}]")
    if option.rule.annotation == "bool":
        return click.option(f"{option.flag}/--no-{str(option.flag)[2:]}", name, default=None, help=text)
    if option.rule.annotation == "Sequence[ImageSource]":
        kind, metavar = _TYPES["ImageSource"]
        return click.option(
            str(option.flag), name, type=kind, metavar=metavar, multiple=True, help=f"{text} Repeatable."
        )
    kind, metavar = _TYPES[option.rule.annotation]
    return click.option(str(option.flag), name, type=kind, metavar=metavar, help=text)


def sampling_options(whose: str = "the bundle's") -> Decorator:
    """The settings that a bundle has defaults for; `take_settings` turns them into keywords."""
    return combined(
        click.option("--size", type=size, metavar="WxH", help=f"Width and height in pixels.  [default: {whose}]"),
        *(request_option(name, whose) for name in _SAMPLING),
    )


def coverage_options(whose: str = "the bundle's") -> Decorator:
    """As `sampling_options`, for a plan, which covers ranges of size and guidance and several step counts."""
    around = f"[default: a range around {whose}]"
    return combined(
        size_ranges_option(f"A size, or a range of sizes, to cover. Repeatable.  {around}"),
        click.option(
            "--guidance", type=number_range, metavar="X[:X]", help=f"A guidance scale, or a range, to cover.  {around}"
        ),
        click.option(
            "--steps",
            type=click.IntRange(1, MAX_STEPS),
            multiple=True,
            metavar="N",
            help=f"Steps to cover. Repeatable.  [default: {whose}]",
        ),
        *(request_option(name, whose) for name in _SAMPLING if name not in ("num_inference_steps", "guidance_scale")),
    )


def request_options() -> Decorator:
    """Every option of a request, but for the plan, which is among `load_options`."""
    others = [
        name for name, option in OPTIONS.items() if option.flag and name not in ("plan", *Defaults.__struct_fields__)
    ]
    return combined(sampling_options(), *map(request_option, others))


def size_ranges_option(description: str) -> Decorator:
    return click.option("--size", "sizes", type=size_range, multiple=True, metavar="WxH[:WxH]", help=description)


def take_settings(given: dict[str, Any]) -> Any:
    """Remove the sampling and adapter options from a command's values, and return them as keywords of `generate`."""
    settings = {name: given.pop(name) for name in (*_SAMPLING, *STEERING_OPTIONS) if name in given}
    if size := given.pop("size", None):
        settings["width"], settings["height"] = size
    return settings


@contextmanager
def needs_extra(*extras: str) -> Iterator[None]:
    """Turn a failed import into the command that installs one of these extras."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise click.ClickException(f"The module {error.name} is not installed: {how_to_install(*extras)}.") from error
