"""What a LoRA from `fewstep distill` changes besides weights: an input for the guidance scale, and the sampling."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from fewstep.errors import CheckpointError
from fewstep.io.tensor_files import Stored
from fewstep.lora.files import Lora
from fewstep.lora.layers import ANOTHER_FAMILY
from fewstep.manifest.schedules import BetaSchedule, Schedule
from fewstep_export.checkpoint import INDEX, Checkpoint

# By the denoiser's class: its component, and the module that the guidance scale enters beside the timestep.
TIME_EMBEDDERS = {
    "UNet2DConditionModel": ("unet", "time_embedding"),
    "SD3Transformer2DModel": ("transformer", "time_text_embed.timestep_embedder"),
}


def projection_layer(denoiser_class: str) -> str:
    """A LoRA holds the projection of the guidance scale as this layer's full difference from zero."""
    return ".".join([*TIME_EMBEDDERS[denoiser_class], "cond_proj"])


def add_guidance_input(checkpoint: Checkpoint, loras: Sequence[tuple[Lora, float]]) -> None:
    """Give the denoiser a projection of zeros, if a LoRA has one to merge into it."""
    layers = {layer.name: layer for lora, _ in loras for layer in lora.layers if "diff" in layer.tensors}
    for kind, (component, embedder) in TIME_EMBEDDERS.items():
        if not (layer := layers.get(projection_layer(kind))):
            continue
        shape = layer.tensors["diff"].shape
        fits = len(shape) == 2 and checkpoint.has(component) and checkpoint.json(INDEX)[component][-1] == kind
        if fits and not checkpoint.json(f"{component}/config.json").get("time_cond_proj_dim"):
            if layer.source not in [lora.source for lora in _applied(loras)]:
                raise CheckpointError(
                    f"{layer.source} replaces the model's guidance, so at strength 0 there would be none. Leave it out."
                )
            checkpoint.extend(
                component, {"time_cond_proj_dim": shape[1]}, {f"{embedder}.cond_proj.weight": _zeros(shape)}
            )


def student_defaults(loras: Iterable[tuple[Lora, float]]) -> dict[str, Any]:
    return {name: value for lora in _applied(loras) for name, value in lora.student.defaults.items()}


def student_schedule(schedule: Schedule, loras: Iterable[tuple[Lora, float]]) -> Schedule:
    """Keep the lcm sampler to the timesteps that were trained."""
    for lora in _applied(loras):
        if timesteps := lora.student.timesteps:
            if not isinstance(schedule, BetaSchedule) or timesteps > schedule.train_timesteps:
                raise CheckpointError(f"{lora.source} was distilled on another noise schedule. {ANOTHER_FAMILY}")
            schedule = replace(schedule, distilled_timesteps=timesteps)
    return schedule


def _applied(loras: Iterable[tuple[Lora, float]]) -> Sequence[Lora]:
    return [lora for lora, strength in loras if strength]


def _zeros(shape: tuple[int, ...]) -> Stored:
    return Stored(shape, "F32", lambda: np.zeros(shape, np.float32))
