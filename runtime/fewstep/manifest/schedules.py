"""The noise schedule that a model was trained with."""

import math
from typing import Annotated, Literal

from msgspec import Meta

from fewstep.manifest.graphs import Positive, Record

SHIFTS = (0.01, 100)

Timesteps = Annotated[int, Meta(ge=2, le=1_000_000)]
BetaCurve = Literal["linear", "scaled_linear", "squaredcos_cap_v2"]
Prediction = Literal["epsilon", "v_prediction", "sample"]
SolverKind = Literal["midpoint", "heun", "bh1", "bh2", "logrho"]
AboveZero = Annotated[float, Meta(gt=0, le=1e6)]
LogShift = Annotated[float, Meta(ge=math.log(SHIFTS[0]), le=math.log(SHIFTS[1]))]


class FewSteps(Record, frozen=True):
    """FLUX.2's shift depends on the steps too: this line holds at `steps[0]`, and `DynamicShift`'s at `steps[1]`.

    Past the last of that one's `tokens`, only that one holds.
    """

    steps: tuple[Positive, Positive]
    log_shifts: tuple[LogShift, LogShift]

    def __post_init__(self) -> None:
        if self.steps[0] >= self.steps[1]:
            raise ValueError(f"the shift's two numbers of steps are {self.steps}, and must rise")


class DynamicShift(Record, frozen=True):
    """The logarithm of the shift, as a line through two numbers of image tokens."""

    tokens: tuple[Positive, Positive]
    log_shifts: tuple[LogShift, LogShift]
    few_steps: FewSteps | None = None

    def __post_init__(self) -> None:
        if self.tokens[0] == self.tokens[1]:
            raise ValueError(f"the shift is a line through two numbers of tokens, and both are {self.tokens[0]}")


class Solver(Record, frozen=True):
    """The options of a checkpoint's scheduler that the multistep samplers read. Euler reads `final_sigma` too."""

    order: Literal[1, 2, 3] = 2
    kind: SolverKind = "midpoint"  # as in diffusers, a sampler takes another's kind for its own default
    lower_order_final: bool = True
    euler_at_final: bool = False
    final_sigma: Literal["zero", "sigma_min"] = "zero"
    uncorrected: tuple[int, ...] = ()  # the steps that UniPC does not correct


class FlowSchedule(Record, frozen=True, tag_field="kind", tag="flow"):
    train_timesteps: Timesteps
    shift: Annotated[float, Meta(ge=SHIFTS[0], le=SHIFTS[1])]
    dynamic_shift: DynamicShift | None = None
    solver: Solver = Solver()


class BetaSchedule(Record, frozen=True, tag_field="kind", tag="beta"):
    """Variance-preserving diffusion (Ho et al. 2020). None stands for each sampler's own default in diffusers."""

    train_timesteps: Timesteps
    betas: tuple[float, float]
    curve: BetaCurve
    prediction: Prediction
    zero_terminal_snr: bool = False
    spacing: Literal["leading", "linspace", "trailing"] | None = None
    steps_offset: int = 0
    ends_clean: bool | None = None  # whether DDIM and PNDM step past timestep 0
    distilled_steps: Positive = 50  # the length of the grid that LCM picks from
    distilled_timesteps: Positive | None = None  # where that grid ends, if before the last timestep
    timestep_scaling: Annotated[float, Meta(ge=0, le=1e6)] = 10.0  # in LCM's boundary condition
    clip_range: AboveZero = 1.0  # the limit of `clip_sample`
    large_variance: bool = False  # whether DDPM adds the forward step's variance, or the posterior's
    solver: Solver = Solver()

    def __post_init__(self) -> None:
        if not 0 < self.betas[0] <= self.betas[1] < 1:
            raise ValueError(f"the betas are {self.betas}, and must rise between 0 and 1")
        if self.zero_terminal_snr and self.prediction == "epsilon":
            raise ValueError("a terminal SNR of zero (rescale_betas_zero_snr) needs v_prediction, not epsilon")
        if not 0 <= self.steps_offset < self.train_timesteps or self.distilled_steps > self.train_timesteps:
            raise ValueError(
                f"steps_offset and the distilled steps must lie within the {self.train_timesteps} timesteps"
            )


class Preconditioned(Record, frozen=True):
    """A network whose input and output are scaled as by Karras et al. 2022."""

    train_timesteps: Timesteps
    sigmas: tuple[AboveZero, AboveZero]  # the least and the greatest ratio of noise to signal
    sigma_data: AboveZero
    rho: AboveZero

    def __post_init__(self) -> None:
        if self.sigmas[0] >= self.sigmas[1]:
            raise ValueError(f"the sigmas are {self.sigmas}, and must rise")


class EdmSchedule(Preconditioned, frozen=True, tag_field="kind", tag="edm"):
    prediction: Literal["epsilon", "v_prediction"]
    curve: Literal["karras", "exponential"]
    solver: Solver = Solver()


class ConsistencySchedule(Preconditioned, frozen=True, tag_field="kind", tag="consistency"):
    """A consistency model (Song et al. 2023)."""

    noise_scale: float = 1.0  # of the noise that each step adds


Schedule = FlowSchedule | BetaSchedule | EdmSchedule | ConsistencySchedule
