"""The consistency loss (Song et al. 2023), in latent space and with skipping steps (Luo et al. 2023)."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fewstep_calibration.distill.adapter import Adapter
from fewstep_calibration.distill.families import Condition
from fewstep_calibration.distill.model import TorchModel

# Where the pseudo-Huber loss turns from quadratic to linear (Song and Dhariwal 2023).
HUBER_SCALE = 0.00054


def consistency_loss(
    model: TorchModel,
    adapter: Adapter,
    target_weights: Mapping[str, Tensor],
    clean: Tensor,
    condition: Condition,
    generator: torch.Generator,
    *,
    teacher: bool,
) -> Tensor:
    """How far the student's clean estimates differ at the two ends of one step along a trajectory.

    With a teacher, its solver takes the step. Without, both ends are the same picture under the same noise.
    """
    rows, process, skip = len(clean), model.process, model.recipe.skip
    starts = torch.arange(process.student_start, 0, -skip)
    steps = torch.randint(len(starts), (rows,), generator=generator)
    start, end = process.at(starts[steps]), process.at((starts[steps] - skip).clamp(min=0))
    noise, guidance = model.noise(rows, generator), model.draw_guidance(rows, generator)
    if teacher:
        earlier = starts[(steps * torch.rand(rows, generator=generator)).long()]
        clean = _with_own_estimates(model, clean, earlier, condition, guidance, generator)
    x = start.mix(clean, noise)
    if teacher:
        with adapter.disabled():
            later = model.solver_step(x, start, end, condition, guidance)
    else:
        later = end.mix(clean, noise)
    with torch.no_grad(), adapter.replaced(target_weights):
        target = model.estimate(later, end, condition, guidance).clean
    error = model.estimate(x, start, condition, guidance).clean - target
    # Of each whole latent. Taken value by value it seeks each one's median, which erases small objects.
    return ((error.square().mean((1, 2, 3)) + HUBER_SCALE**2).sqrt() - HUBER_SCALE).mean()


def _with_own_estimates(
    model: TorchModel,
    clean: Tensor,
    positions: Tensor,
    condition: Condition,
    guidance: Tensor,
    generator: torch.Generator,
) -> Tensor:
    """Replace about half of the examples by the student's estimates of them from `positions` (Yin et al. 2024).

    Sampling adds noise to such estimates. A student that has seen only true examples never learns to mend their faults.
    """
    (chosen,) = torch.where(torch.rand(len(clean), generator=generator) < 0.5)
    if not len(chosen):
        return clean
    level, rows = model.process.at(positions[chosen]), chosen.to(clean.device)
    x = level.mix(clean[rows], model.noise(len(rows), generator))
    estimates = model.denoise(x, level, {name: tensor[rows] for name, tensor in condition.items()}, guidance[rows])
    return clean.index_copy(0, rows, estimates)
