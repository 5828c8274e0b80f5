"""A checkpoint's scheduler, as a noise schedule and the name of a sampler."""

from typing import Literal

from fewstep.errors import CheckpointError
from fewstep.manifest.graphs import Positive
from fewstep.manifest.schedules import DynamicShift, FlowSchedule, Schedule
from fewstep_export.checkpoint import INDEX, Checkpoint
from fewstep_export.configs import Config

FLOW_SAMPLERS = {
    "FlowMatchEulerDiscreteScheduler": "euler",
    "FlowMatchLCMScheduler": "lcm",
    "FlowMatchHeunDiscreteScheduler": "heun",
}


class FlowMatchConfig(Config, frozen=True):
    ignored = frozenset({"upscale_mode"})

    num_train_timesteps: Positive = 1000
    shift: float = 1.0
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


def read_flow_scheduler(checkpoint: Checkpoint) -> tuple[Schedule, str]:
    name = checkpoint.json(INDEX)["scheduler"][-1] if checkpoint.has("scheduler") else None
    if name not in FLOW_SAMPLERS:
        raise CheckpointError(f"The checkpoint's scheduler is {name}; fewstep implements {', '.join(FLOW_SAMPLERS)}.")
    config = checkpoint.config("scheduler", FlowMatchConfig, "scheduler_config.json")
    sampler = FLOW_SAMPLERS[name]
    dynamic = DynamicShift((config.base_image_seq_len, config.max_image_seq_len), (config.base_shift, config.max_shift))
    # diffusers' Heun scheduler has no dynamic shift, and its stochastic Euler step is the LCM step.
    shifts = config.use_dynamic_shifting and sampler != "heun"
    schedule = FlowSchedule(config.num_train_timesteps, config.shift, dynamic if shifts else None)
    return schedule, "lcm" if config.stochastic_sampling and sampler == "euler" else sampler
