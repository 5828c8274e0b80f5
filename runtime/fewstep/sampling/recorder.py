"""What a sampler runs against in place of the model."""

import math
from dataclasses import dataclass, field

from fewstep.manifest.schedules import BetaSchedule, FlowSchedule, Preconditioned, Schedule
from fewstep.sampling import edm
from fewstep.sampling.plan import Evaluation, Mix, Operation, OperationName, Plan
from fewstep.sampling.recipe import Recipe

NOISE, IMAGE = Mix.of("noise", 0), Mix.of("image", 0)


@dataclass
class _Call:
    latent: Mix
    timestep: float
    sigma: float
    denoised: Mix = field(init=False)
    operations: tuple[Operation, ...] = ()


class Recorder:
    """Writes down the plan while a sampler runs. Every model is shown to the sampler as a rectified flow."""

    def __init__(self, trained: Schedule, recipe: Recipe, start: Mix) -> None:
        self.trained, self.recipe = trained, recipe
        self._start, self._guided = start, recipe.guidance_scale > 1
        self._calls: list[_Call] = []
        self._draws = 0

    def start(self) -> Mix:
        """Return the first latent, which takes the first draw of noise."""
        self._draws = 1
        return self._start

    def noise(self) -> Mix:
        self._draws += 1
        return Mix.of("noise", self._draws - 1)

    def evaluate(self, latent: Mix, timestep: float, sigma: float) -> tuple[Mix, Mix]:
        """Return the latent, now as one stored term, and the guided velocity there."""
        stored, output = self.predict(self.scale(sigma) * latent, timestep, sigma)
        return 1 / self.scale(sigma) * stored, self.velocity(stored, output, sigma)

    def predict(self, scaled: Mix, timestep: float, sigma: float) -> tuple[Mix, Mix]:
        """As `evaluate`, at the network's own scale: return its input as one stored term, and its guided output."""
        index, recipe = len(self._calls), self.recipe
        self._calls.append(call := _Call(scaled, timestep, sigma))
        stored = Mix.of("latent", index)
        output = conditional = Mix.of("conditional", index)
        if self._guided:
            unconditional = Mix.of("unconditional", index)
            output = unconditional + recipe.guidance_scale * (conditional - unconditional)
        if self._guided and recipe.guidance_rescale:  # Lin et al. 2024, algorithm 2
            rescaled = self._operate("rescale", guided=output, conditional=conditional)
            output += recipe.guidance_rescale * (rescaled - output)
        if self._skips(index):
            output += recipe.skip_scale * (conditional - Mix.of("skipped", index))
        call.denoised = 1 / self.scale(sigma) * stored - sigma * self.velocity(stored, output, sigma)
        return stored, output

    def clipped(self, clean: Mix) -> Mix:
        """With `clip_sample`, limit the newest evaluation's estimate of the clean latent to the data's range."""
        if not self.recipe.clip_sample:
            return clean
        limit = self.trained.clip_range if isinstance(self.trained, BetaSchedule) else 1.0
        self._calls[-1].denoised = clipped = limit * self._operate("clip", latents=1 / limit * clean)
        return clipped

    def scale(self, sigma: float) -> float:
        return input_scale(self.trained, sigma)

    def velocity(self, scaled: Mix, output: Mix, sigma: float) -> Mix:
        """Return noise minus clean latent, given the network's input and output."""
        if isinstance(self.trained, FlowSchedule):
            return output
        if not isinstance(self.trained, BetaSchedule):
            latent, (skip, out) = 1 / self.scale(sigma) * scaled, edm.scalings(self.trained, sigma / (1 - sigma))
            return 1 / sigma * (latent - skip / (1 - sigma) * latent - out * output)
        signal, noise = (1 - sigma) * self.scale(sigma), sigma * self.scale(sigma)
        if self.trained.prediction == "epsilon":
            return (1 + noise / signal) * output - 1 / signal * scaled
        if self.trained.prediction == "sample":
            return 1 / noise * scaled - 1 / sigma * output
        return (signal + noise) * output + (noise - signal) * scaled

    def finish(self, clean: Mix, *, masked: bool = False) -> Plan:
        start, *results = [*(call.latent for call in self._calls), clean]
        unmasked = [*(self.scale(call.sigma) * noised_image(call.sigma) for call in self._calls[1:]), IMAGE]
        return Plan(
            start.terms,
            tuple(
                Evaluation(
                    call.timestep,
                    self._guided,
                    results[index].terms,
                    call.denoised.terms,
                    unmasked[index].terms if masked else (),
                    self._skips(index),
                    call.operations,
                )
                for index, call in enumerate(self._calls)
            ),
        )

    def _skips(self, index: int) -> bool:
        return self._guided and index in self.recipe.skipping_steps

    def _operate(self, graph: OperationName, **operands: Mix) -> Mix:
        """Add a step that is not linear to the newest evaluation, and return its result."""
        self._calls[-1].operations += (Operation(graph, tuple((name, x.terms) for name, x in operands.items())),)
        return Mix.of(graph, len(self._calls) - 1)


def input_scale(trained: Schedule, sigma: float) -> float:
    """Return the factor from a latent to the network's input, which for a diffusion model has unit variance."""
    if isinstance(trained, FlowSchedule):
        return 1.0
    return 1 / math.hypot(sigma, (1 - sigma) * (trained.sigma_data if isinstance(trained, Preconditioned) else 1))


def noised_image(sigma: float) -> Mix:
    return (1 - sigma) * IMAGE + sigma * NOISE
