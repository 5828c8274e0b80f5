"""Reading a component's config. What a config class does not list is not implemented, and is an error."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar, get_args, get_origin, get_type_hints

import msgspec

from fewstep.errors import CheckpointError

Factor = Annotated[float, msgspec.Meta(gt=0)]


class Config(msgspec.Struct, frozen=True):
    """The options of a component, with its library's defaults. A `Literal` lists the values that are implemented."""

    # Options that do not affect inference.
    ignored: ClassVar[frozenset[str]] = frozenset()
    # transformers writes every generic option of its base class into a config, and ignores any it does not know.
    allows_unknown: ClassVar[bool] = False


C = TypeVar("C", bound=Config)


def parse_config(source: str, values: Mapping[str, Any], kind: type[C]) -> C:
    fields = get_type_hints(kind, include_extras=True)
    values = {
        name: _whole(value) if get_origin(fields.get(name)) is Literal else value for name, value in values.items()
    }
    for name, value in values.items():
        if name in kind.__struct_fields__:
            try:
                msgspec.convert(value, fields[name])
            except msgspec.ValidationError as error:
                literal = get_args(fields[name]) if get_origin(fields[name]) is Literal else None
                rule = f"fewstep implements {', '.join(map(repr, literal))}" if literal else str(error)
                raise CheckpointError(f"{source} sets {name} to {value!r}; {rule}.") from error
        elif not (kind.allows_unknown or name.startswith("_") or name in kind.ignored):
            raise CheckpointError(
                f"{source} sets {name}, which is not implemented; fewstep knows {', '.join(kind.__struct_fields__)}."
            )
    return msgspec.convert(values, kind)


def _whole(value: object) -> object:
    """Configs write one as 1 or as 1.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
