"""The noise schedule that a model was trained with."""

from typing import Literal

from fewstep.manifest.graphs import Positive, Record


class DynamicShift(Record, frozen=True):
    """The logarithm of the shift, as a line through two numbers of image tokens."""

    tokens: tuple[Positive, Positive]
    log_shifts: tuple[float, float]


class FlowSchedule(Record, frozen=True, tag_field="kind", tag="flow"):
    train_timesteps: Positive
    shift: float
    dynamic_shift: DynamicShift | None = None


class BetaSchedule(Record, frozen=True, tag_field="kind", tag="beta"):
    """Variance-preserving diffusion (Ho et al. 2020). None stands for each sampler's own default in diffusers."""

    train_timesteps: Positive
    betas: tuple[float, float]
    curve: Literal["linear", "scaled_linear"]
    prediction: Literal["epsilon", "v_prediction"]
    zero_terminal_snr: bool = False
    spacing: Literal["leading", "linspace", "trailing"] | None = None
    steps_offset: int = 0
    ends_clean: bool | None = None  # whether DDIM and PNDM step past timestep 0
    distilled_steps: Positive = 50  # the length of the grid that LCM picks from
    timestep_scaling: float = 10.0  # in LCM's boundary condition


Schedule = FlowSchedule | BetaSchedule
