"""Arguments and options that several commands share."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import click

from fewstep.backends import BACKENDS
from fewstep.sampling.samplers import SAMPLERS
from fewstep.sampling.schedules import SCHEDULES

F = TypeVar("F", bound=Callable[..., Any])

PRECISIONS = ("fp16", "bf16", "fp32", "int8", "fp8")


def size(value: str | tuple[int, int]) -> tuple[int, int]:
    if isinstance(value, tuple):
        return value
    if not (match := re.fullmatch(r"\s*(\d+)\s*(?:[x\u00d7]\s*(\d+))?\s*", value, re.IGNORECASE)):
        raise ValueError(f"{value!r} is not a size; write WIDTHxHEIGHT, as in 1024x768.")
    return int(match[1]), int(match[2] or match[1])


def combined(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def apply(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


bundle_argument = click.argument("bundle", type=click.Path(path_type=Path))
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
precision_option = click.option(
    "--precision", type=click.Choice(PRECISIONS), help="Which of the bundle's precisions.  [default: as exported]"
)
plan_option = click.option("--plan", metavar="NAME", help="A plan made by `fewstep tune`.")
backend_options = combined(
    click.option(
        "--backend", type=click.Choice(BACKENDS), default="auto", show_default=True, help="What runs the model."
    ),
    click.option("--device", metavar="cpu|cuda[:N]", help="Where it runs.  [default: the first GPU, if there is one]"),
    click.option("--low-memory", is_flag=True, help="Hold one network in memory at a time."),
)
# The keywords of `fewstep.load`.
load_options = combined(backend_options, precision_option, plan_option)
sampler_options = combined(
    click.option("--steps", "num_inference_steps", type=int, help="Sampler steps."),
    click.option("--guidance", "guidance_scale", type=float, help="Guidance scale; 1 or less turns guidance off."),
    click.option("--sampler", type=click.Choice(list(SAMPLERS)), help="The sampler."),
    click.option("--schedule", type=click.Choice(SCHEDULES), help="The spacing of steps; turbo checkpoints use even."),
    click.option("--shift", type=float, help="How far steps crowd toward noise, in SD3 and FLUX."),
    click.option("--max-sequence-length", type=int, help="The number of T5 tokens."),
)
# The settings that a bundle has defaults for; `sampling_settings` turns them into keywords.
sampling_options = combined(
    click.option("--size", type=size, metavar="WxH", help="Width and height in pixels."), sampler_options
)


def sizes_option(description: str) -> Callable[[F], F]:
    return click.option("--size", "sizes", type=size, multiple=True, metavar="WxH", help=description)


def sampling_settings(size: tuple[int, int] | None, **options: Any) -> dict[str, Any]:
    return options | (dict(zip(("width", "height"), size, strict=True)) if size else {})


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import into the name of the extra that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise click.ClickException(f"This command needs {error.name}: install fewstep's `{extra}` extra.") from error
