"""The options of a distillation. Checking them needs no PyTorch, so mistakes are found at once."""

from typing import Annotated, Any, Literal, get_type_hints

import msgspec
from msgspec import Meta

from fewstep.errors import RequestError
from fewstep.settings import MAX_GUIDANCE, MAX_SEQUENCE_LENGTH

Count = Annotated[int, Meta(ge=1, le=10**7)]
Guidance = Annotated[float, Meta(ge=1, le=MAX_GUIDANCE)]
Side = Annotated[int, Meta(ge=1, le=8192)]


class Recipe(msgspec.Struct, frozen=True, kw_only=True):
    """None takes the model's own value."""

    train_steps: Count = 2000
    batch: Annotated[int, Meta(ge=1, le=4096)] = 8
    accumulate: Annotated[int, Meta(ge=1, le=4096)] = 1
    learning_rate: Annotated[float, Meta(gt=0, le=1)] = 1e-4
    rank: Annotated[int, Meta(ge=1, le=1024)] = 64
    skip: Annotated[int, Meta(ge=1, le=1000)] = 20  # the papers' k
    guidance: tuple[Guidance, Guidance] | None = None  # the ends of a range; the papers' w is this less 1
    shift: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    ema: Annotated[float, Meta(ge=0, lt=1)] = 0.0  # the decay of the target's weights; 0 is the student itself
    teacher_samples: Count = 1024
    size: tuple[Side, Side] | None = None
    max_sequence_length: Annotated[int, Meta(ge=1, le=MAX_SEQUENCE_LENGTH)] = 256
    t5: bool = True
    precision: Literal["bf16", "fp16", "fp32"] = "bf16"
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0

    def __post_init__(self) -> None:
        for name, kind in get_type_hints(Recipe, include_extras=True).items():
            value: Any = getattr(self, name)
            try:
                msgspec.convert(value, kind)
            except msgspec.ValidationError as error:
                raise RequestError(f"{name} is {value!r}. {error}.") from error
