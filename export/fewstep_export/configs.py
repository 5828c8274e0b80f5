"""Reading a component's config. What a config class does not list is not implemented, and is an error."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, get_args, get_origin, get_type_hints

import msgspec

from fewstep.errors import CheckpointError, brief

# Above any size, count or factor of a published model.
MAX_NUMBER = 1_000_000

Factor = Annotated[float, msgspec.Meta(gt=0)]


class Config(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The options of a component, with its library's defaults. A `Literal` lists the values that are implemented."""

    # Options that do not affect inference.
    ignored: ClassVar[frozenset[str]] = frozenset()
    # transformers writes every generic option of its base class into a config, and ignores any it does not know.
    allows_unknown: ClassVar[bool] = False


def parse_config[C: Config](source: str, values: Mapping[str, Any], kind: type[C]) -> C:
    options = {
        name: int(value) if isinstance(value, float) and value.is_integer() else value  # one is written 1 or 1.0
        for name, value in values.items()
        if name in kind.__struct_fields__ or not (kind.allows_unknown or name.startswith("_") or name in kind.ignored)
    }
    try:
        config = msgspec.convert(options, kind)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"{source} {_explained(error, options, kind)}.") from error
    if name := next((name for name, value in options.items() if not _in_range(value)), None):
        raise CheckpointError(f"{source} sets {name} to {brief(options[name])}; give a number up to {MAX_NUMBER:,}.")
    return config


def _in_range(value: object) -> bool:
    if isinstance(value, list):
        return all(map(_in_range, value))
    return not isinstance(value, int | float) or abs(value) <= MAX_NUMBER  # NaN is not


def _explained(error: msgspec.ValidationError, options: Mapping[str, Any], kind: type[Config]) -> str:
    if unknown := options.keys() - set(kind.__struct_fields__):
        return f"sets {min(unknown)}, which is not implemented; fewstep knows {', '.join(kind.__struct_fields__)}"
    if not (field := re.search(r"`\$\.(\w+)", str(error))):
        return f"cannot be used: {error}. Use the config that was published"
    hint = get_type_hints(kind)[name := field[1]]
    rule = f"fewstep implements {', '.join(map(repr, get_args(hint)))}"
    return f"sets {name} to {brief(options[name])}; {rule if get_origin(hint) is Literal else f'correct it ({error})'}"
