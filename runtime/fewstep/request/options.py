"""How an option is declared. The library, the command line, the server and the manual all take it from there."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import MISSING, dataclass
from typing import Any, ClassVar, NamedTuple

from fewstep.checks import Rule
from fewstep.manifest import Manifest

Values = Mapping[str, Any]


class Ignored(NamedTuple):
    """A setting that has no effect on a picture."""

    param: str
    reason: str


def same_value(value: Any) -> Hashable:
    return value


def any_value(_: Any) -> Hashable:
    return None


def same_presence(value: Any) -> Hashable:
    return value is None


def as_list(value: Any) -> object:
    value = value.tolist() if getattr(value, "ndim", 0) == 1 else value
    return list(value) if isinstance(value, tuple) else value


class Option(NamedTuple):
    """The defaults are the safe ones: a new option splits batches, and no fitted plan covers it."""

    rule: Rule
    help: str
    default: Any = MISSING  # left out if its record always works one out
    flag: str | None = None  # on the command line
    batch: Callable[[Any], Hashable] = same_value  # pictures share a batch only if this is equal for their values
    # For an option that may have a value for each prompt. It returns a list or range of those, or the one for all.
    split: Callable[[Any], object] | None = None
    any_plan: bool = False  # whether a fitted plan holds for every value of it
    served: bool = True  # whether a server's clients may give it


def option(*arguments: Any, **details: Any) -> Any:
    """Declare a field of an `OptionRecord`. It takes the arguments of `Option`."""
    declared = Option(*arguments, **details)
    if isinstance(declared.default, dict):
        return dataclasses.field(default_factory=dict, metadata={"option": declared})
    return dataclasses.field(default=declared.default, metadata={"option": declared})


@dataclass(frozen=True, kw_only=True)
class OptionRecord:
    """Options that are checked together. Each value has already passed its own rule."""

    # Other records' options that `resolve` reads. The size is not listed, since it is the same for all of a request.
    also_reads: ClassVar[tuple[str, ...]] = ()

    @classmethod
    @functools.cache
    def options(cls) -> dict[str, Option]:
        return {field.name: field.metadata["option"] for field in dataclasses.fields(cls)}

    @classmethod
    def resolve(cls, manifest: Manifest, given: Values, defaults: Values) -> Values:
        """Check the given values against the bundle. Return those that differ from the given ones and the defaults."""
        return {}

    def ignored(self, manifest: Manifest, guided: bool) -> Iterator[Ignored]:
        """Yield what has no effect. `guided` says whether the picture has an unconditional pass."""
        yield from ()
