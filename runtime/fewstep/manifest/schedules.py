"""The noise schedule that a model was trained with."""

from fewstep.manifest.graphs import Positive, Record


class DynamicShift(Record, frozen=True):
    """The logarithm of the shift, as a line through two numbers of image tokens."""

    tokens: tuple[Positive, Positive]
    log_shifts: tuple[float, float]


class FlowSchedule(Record, frozen=True, tag_field="kind", tag="flow"):
    train_timesteps: Positive
    shift: float
    dynamic_shift: DynamicShift | None = None


Schedule = FlowSchedule
