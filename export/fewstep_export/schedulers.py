"""A checkpoint's scheduler, as a noise schedule and the name of a sampler."""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import msgspec

from fewstep.errors import CheckpointError, invalid
from fewstep.manifest.graphs import Positive
from fewstep.manifest.schedules import (
    BetaCurve,
    BetaSchedule,
    ConsistencySchedule,
    EdmSchedule,
    FlowSchedule,
    Prediction,
    Schedule,
    Solver,
    SolverKind,
)
from fewstep.sampling.levels import CURVES
from fewstep_export.checkpoint import Checkpoint
from fewstep_export.configs import Config, Factor, parse_config

# The samplers of models that were distilled to a few steps, with their guidance.
DISTILLED_SAMPLERS = ("lcm", "tcd")
_SOURCE = "scheduler/scheduler_config.json"
_WAY_OUT = "To sample the model another way, name one with --sampler."


class Scheduler(NamedTuple):
    trained: Schedule
    sampler: str
    spacing: str = "diffusers"
    clips: bool = False


class SolverConfig(Config, frozen=True):
    # A config keeps the options of the schedulers that it was converted from, and diffusers ignores them.
    allows_unknown = True

    num_train_timesteps: Positive = 1000
    solver_order: Literal[1, 2, 3] = 2
    solver_type: SolverKind = "midpoint"
    lower_order_final: bool = True
    euler_at_final: bool = False
    final_sigmas_type: Literal["zero", "sigma_min", None] = None
    disable_corrector: tuple[int, ...] = ()

    @property
    def solver(self) -> Solver:
        return Solver(
            self.solver_order,
            self.solver_type,
            self.lower_order_final,
            self.euler_at_final,
            self.final_sigmas_type or "zero",
            self.disable_corrector,
        )


class BetaConfig(SolverConfig, frozen=True):
    beta_start: float = 0.0001
    beta_end: float = 0.02
    beta_schedule: BetaCurve = "linear"
    trained_betas: Literal[None] = None
    prediction_type: Prediction = "epsilon"
    timestep_type: Literal["discrete"] = "discrete"
    rescale_betas_zero_snr: bool = False
    timestep_spacing: Literal["leading", "linspace", "trailing", None] = None
    steps_offset: int = 0
    set_alpha_to_one: bool | None = None
    use_karras_sigmas: bool | None = False
    use_exponential_sigmas: bool | None = False
    use_beta_sigmas: bool | None = False
    original_inference_steps: Positive = 50
    timestep_scaling: float = 10.0
    clip_sample: bool | None = False
    clip_sample_range: Factor = 1.0
    variance_type: Literal["fixed_small", "fixed_small_log", "fixed_large", None] = None


class EdmConfig(SolverConfig, frozen=True):
    sigma_min: Factor = 0.002
    sigma_max: Factor = 80.0
    sigma_data: Factor = 0.5
    rho: Factor = 7.0
    sigma_schedule: Literal["karras", "exponential"] = "karras"
    prediction_type: Literal["epsilon", "v_prediction"] = "epsilon"


class ConsistencyConfig(Config, frozen=True):
    num_train_timesteps: Positive = 40
    sigma_min: Factor = 0.002
    sigma_max: Factor = 80.0
    sigma_data: Factor = 0.5
    s_noise: float = 1.0
    rho: Factor = 7.0
    clip_denoised: bool = True


class FlowMatchConfig(Config, frozen=True):
    ignored = frozenset({"upscale_mode"})

    num_train_timesteps: Positive = 1000
    shift: Factor = 1.0
    use_dynamic_shifting: bool = False
    base_shift: float = 0.5
    max_shift: float = 1.15
    base_image_seq_len: Positive = 256
    max_image_seq_len: Positive = 4096
    stochastic_sampling: bool = False
    time_shift_type: Literal["exponential"] = "exponential"
    invert_sigmas: Literal[False, None] = False
    shift_terminal: Literal[None] = None
    scale_factors: Literal[None] = None
    use_karras_sigmas: Literal[False, None] = False
    use_exponential_sigmas: Literal[False, None] = False
    use_beta_sigmas: Literal[False, None] = False


class FlowSolverConfig(SolverConfig, frozen=True):
    """What a multistep scheduler must set, beside the options that it shares with the FlowMatch ones."""

    prediction_type: Literal["flow_prediction"] = "flow_prediction"
    use_flow_sigmas: Literal[True] = True
    final_sigmas_type: Literal["zero"] = "zero"
    flow_shift: Factor = 1.0


class _Known(NamedTuple):
    sampler: str
    fixed: Mapping[str, object] = {}  # options that it reads, with the one value of each that is implemented
    defaults: Mapping[str, object] = {}  # where they differ from `fixed` or from its config class


_LINEAR: dict[str, object] = {"thresholding": False}
_OWN_RANGE: dict[str, object] = {"sigma_min": None, "sigma_max": None}
_MULTISTEP = _LINEAR | _OWN_RANGE
_SD_BETAS: dict[str, object] = {"beta_start": 0.00085, "beta_end": 0.012}
_DISTILLED = _SD_BETAS | {"beta_schedule": "scaled_linear"}
_DPM_SOLVER = _Known("dpmpp", _MULTISTEP | {"use_lu_lambdas": False, "lambda_min_clipped": -math.inf})
_UNIPC = _Known("unipc", _MULTISTEP | {"predict_x0": True, "solver_p": None})
_NO_FLOW = {"use_flow_sigmas": False}
BETA_SCHEDULERS = {
    "PNDMScheduler": _Known("pndm", {"skip_prk_steps": True}, {"skip_prk_steps": False}),
    "DDPMScheduler": _Known("ddpm", _LINEAR, {"clip_sample": True}),
    "DDIMScheduler": _Known("ddim", _LINEAR, {"clip_sample": True}),
    "EulerDiscreteScheduler": _Known("euler", _OWN_RANGE | {"interpolation_type": "linear"}),
    "EulerAncestralDiscreteScheduler": _Known("euler_ancestral"),
    "HeunDiscreteScheduler": _Known("heun", _OWN_RANGE, _SD_BETAS),
    "DPMSolverMultistepScheduler": _Known("dpmpp", {**_DPM_SOLVER.fixed, **_NO_FLOW}),
    "UniPCMultistepScheduler": _Known("unipc", {**_UNIPC.fixed, **_NO_FLOW}),
    "DEISMultistepScheduler": _Known("deis", _MULTISTEP | _NO_FLOW),
    "LCMScheduler": _Known("lcm", _LINEAR, _DISTILLED),
    "TCDScheduler": _Known("tcd", {}, _DISTILLED),
}
EDM_SCHEDULERS = {"EDMEulerScheduler": _Known("euler"), "EDMDPMSolverMultistepScheduler": _Known("dpmpp", _LINEAR)}
FLOW_MATCH_SAMPLERS = {
    "FlowMatchEulerDiscreteScheduler": "euler",
    "FlowMatchLCMScheduler": "lcm",
    "FlowMatchHeunDiscreteScheduler": "heun",
}
FLOW_SOLVERS = {"DPMSolverMultistepScheduler": _DPM_SOLVER, "UniPCMultistepScheduler": _UNIPC}
# By `algorithm_type`. diffusers takes DEIS's for its own default.
_DPM_SOLVER_SUFFIXES = {"dpmsolver++": "", "deis": "", "sde-dpmsolver++": "_sde"}


def read_diffusion_scheduler(checkpoint: Checkpoint, overruled: Mapping[str, Any], sampler: str | None) -> Scheduler:
    """`overruled` replaces options of the config. A named `sampler` needs only the schedule."""
    name, values = checkpoint.scheduler_class, checkpoint.json(_SOURCE)
    if name in EDM_SCHEDULERS:
        return _edm_scheduler(values, sampler or _sampler(EDM_SCHEDULERS[name], values))
    if name not in BETA_SCHEDULERS and not (sampler and "beta_end" in values):
        raise _unknown(name, [*BETA_SCHEDULERS, *EDM_SCHEDULERS], f" {_WAY_OUT}" if "beta_end" in values else "")
    known = BETA_SCHEDULERS.get(name, _Known(""))
    values = {**known.defaults, **values, **overruled}
    config = parse_config(_SOURCE, values, BetaConfig)
    schedule = _schedule(
        BetaSchedule,
        train_timesteps=config.num_train_timesteps,
        betas=(config.beta_start, config.beta_end),
        curve=config.beta_schedule,
        prediction=config.prediction_type,
        zero_terminal_snr=config.rescale_betas_zero_snr,
        spacing=config.timestep_spacing,
        steps_offset=config.steps_offset,
        ends_clean=config.set_alpha_to_one,
        distilled_steps=config.original_inference_steps,
        timestep_scaling=config.timestep_scaling,
        clip_range=config.clip_sample_range,
        large_variance=config.variance_type == "fixed_large",
        solver=config.solver,
    )
    sampler = sampler or _sampler(known, values)
    # A sampler with no such curves falls back on its own grid. diffusers' ancestral Euler ignores these options.
    curves = [curve for curve in CURVES if values.get(f"use_{curve}_sigmas") and sampler != "euler_ancestral"]
    return Scheduler(schedule, sampler, curves[0] if curves else "diffusers", bool(config.clip_sample))


def _edm_scheduler(values: Mapping[str, Any], sampler: str) -> Scheduler:
    config = parse_config(_SOURCE, values, EdmConfig)
    options = {"prediction": config.prediction_type, "curve": config.sigma_schedule, "solver": config.solver}
    return Scheduler(_schedule(EdmSchedule, **_preconditioning(config), **options), sampler)


def read_consistency_scheduler(checkpoint: Checkpoint) -> Scheduler:
    if (name := checkpoint.scheduler_class) != "CMStochasticIterativeScheduler":
        raise _unknown(name, ["CMStochasticIterativeScheduler"])
    config = parse_config(_SOURCE, checkpoint.json(_SOURCE), ConsistencyConfig)
    schedule = _schedule(ConsistencySchedule, **_preconditioning(config), noise_scale=config.s_noise)
    return Scheduler(schedule, "consistency", clips=config.clip_denoised)


def read_flow_scheduler(checkpoint: Checkpoint, sampler: str | None, spacing: str = "diffusers") -> Scheduler:
    """`spacing` is the one that the family's pipeline gives the FlowMatch schedulers. The others keep their own."""
    name, values, solver = checkpoint.scheduler_class, checkpoint.json(_SOURCE), Solver()
    if name in FLOW_SOLVERS:
        unset = {"prediction_type": "epsilon", "use_flow_sigmas": False}
        own = parse_config(_SOURCE, unset | values, FlowSolverConfig)
        shared = {key: value for key, value in values.items() if key in FlowMatchConfig.__struct_fields__}
        config, solver = parse_config(_SOURCE, shared | {"shift": own.flow_shift}, FlowMatchConfig), own.solver
        own_sampler, spacing = sampler or _sampler(FLOW_SOLVERS[name], values), "diffusers"
    elif name in FLOW_MATCH_SAMPLERS:
        config, own_sampler = parse_config(_SOURCE, values, FlowMatchConfig), FLOW_MATCH_SAMPLERS[name]
    else:
        raise _unknown(name, [*FLOW_MATCH_SAMPLERS, *FLOW_SOLVERS])
    tokens, log_shifts = (config.base_image_seq_len, config.max_image_seq_len), (config.base_shift, config.max_shift)
    # diffusers' Heun scheduler has no dynamic shift, and its stochastic Euler step is the LCM step.
    shifts = config.use_dynamic_shifting and FLOW_MATCH_SAMPLERS.get(name) != "heun"
    schedule = _schedule(
        FlowSchedule,
        train_timesteps=config.num_train_timesteps,
        shift=config.shift,
        dynamic_shift={"tokens": tokens, "log_shifts": log_shifts} if shifts else None,
        solver=solver,
    )
    return Scheduler(schedule, "lcm" if config.stochastic_sampling and own_sampler == "euler" else own_sampler, spacing)


def with_prediction(schedule: Schedule, prediction: str | None) -> Schedule:
    """Say what a network predicts, for weights that came with no config of their own."""
    if prediction is None:
        return schedule
    if not isinstance(schedule, BetaSchedule | EdmSchedule):
        raise invalid("prediction_type", prediction, "this kind of model has no choice of one. Leave it out")
    try:
        return msgspec.convert(msgspec.structs.asdict(schedule) | {"prediction": prediction}, type(schedule))
    except msgspec.ValidationError as error:
        raise invalid("prediction_type", prediction, f"it does not fit the scheduler ({error}). Give another") from None


def _sampler(known: _Known, values: Mapping[str, Any]) -> str:
    """Return the sampler that does what a scheduler does with these options, if there is one."""

    def unimplemented(option: str, *implemented: object) -> CheckpointError:
        choices = ", ".join(map(repr, implemented))
        return CheckpointError(
            f"{_SOURCE} sets {option} to {values[option]!r}; fewstep implements {choices}. {_WAY_OUT}"
        )

    for option, implemented in known.fixed.items():
        if values.get(option, implemented) not in (implemented, None):
            raise unimplemented(option, implemented)
    if known.sampler != "dpmpp":
        return known.sampler
    if (suffix := _DPM_SOLVER_SUFFIXES.get(str(values.get("algorithm_type", "dpmsolver++")))) is None:
        raise unimplemented("algorithm_type", "dpmsolver++", "sde-dpmsolver++")
    return f"dpmpp_{3 if values.get('solver_order') == 3 else 2}m{suffix}"


def _preconditioning(config: EdmConfig | ConsistencyConfig) -> dict[str, object]:
    return {
        "train_timesteps": config.num_train_timesteps,
        "sigmas": (config.sigma_min, config.sigma_max),
        "sigma_data": config.sigma_data,
        "rho": config.rho,
    }


def _schedule[S: Schedule](kind: type[S], **fields: object) -> S:
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"{_SOURCE} cannot be used: {error}. Correct it.") from error


def _unknown(name: str, implemented: list[str], way_out: str = "") -> CheckpointError:
    return CheckpointError(
        f"The checkpoint's scheduler is {name}; fewstep implements {', '.join(implemented)}.{way_out}"
    )
