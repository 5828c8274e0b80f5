"""A plan: which network evaluations to make, and the weighted sum that follows each."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal, Self

import msgspec

Branch = Literal["conditional", "unconditional"]
Source = Literal["latent", "noise", "conditional", "unconditional"]

# The most terms that one weighted sum may have.
MAX_TERMS = 64


class Term(msgspec.Struct, frozen=True, array_like=True):
    """A weight on the input ("latent") or an output of evaluation `index`, or on noise draw `index`."""

    source: Source
    index: int
    weight: float


class Evaluation(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    timestep: float
    guided: bool  # whether the unconditional branch runs beside the conditional one
    terms: tuple[Term, ...]  # the next evaluation's input; after the last, the clean latent
    denoised: tuple[Term, ...]  # an estimate of the clean latent, for previews


class Plan(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    start: tuple[Term, ...]  # the first evaluation's input; noise draw 0 is the request's starting noise
    evaluations: tuple[Evaluation, ...]

    @property
    def cost(self) -> int:
        """The number of passes through the denoiser, per picture."""
        return sum(1 + evaluation.guided for evaluation in self.evaluations)

    @property
    def guided(self) -> bool:
        return any(evaluation.guided for evaluation in self.evaluations)

    @property
    def sums(self) -> list[tuple[Term, ...]]:
        """The terms of each latent in turn, from the first input to the clean one."""
        return [self.start, *(evaluation.terms for evaluation in self.evaluations)]

    @property
    def skeleton(self) -> Hashable:
        """All but the weights. Pictures whose plans agree on this can share a batch."""
        return (
            tuple((evaluation.timestep, evaluation.guided) for evaluation in self.evaluations),
            tuple(tuple((term.source, term.index) for term in terms) for terms in self.sums),
        )


@dataclass(frozen=True)
class Mix:
    """A symbolic weighted sum, so that a sampler can be written as arithmetic on latents."""

    weights: dict[tuple[Source, int], float]

    @classmethod
    def of(cls, source: Source, index: int) -> Self:
        return cls({(source, index): 1.0})

    def __add__(self, other: "Mix") -> "Mix":
        keys = self.weights | other.weights
        return Mix({key: self.weights.get(key, 0.0) + other.weights.get(key, 0.0) for key in keys})

    def __sub__(self, other: "Mix") -> "Mix":
        return self + -1.0 * other

    def __rmul__(self, factor: float) -> "Mix":
        return Mix({key: float(factor) * weight for key, weight in self.weights.items()})

    @property
    def terms(self) -> tuple[Term, ...]:
        return tuple(Term(source, index, weight) for (source, index), weight in self.weights.items() if weight)


class Recorder:
    """Stands in for the model while a sampler runs, and writes down the plan."""

    def __init__(self, guidance_scale: float) -> None:
        self._guidance_scale = guidance_scale
        self._inputs: list[Mix] = []
        self._timesteps: list[float] = []
        self._denoised: list[Mix] = []
        self._draws = 0

    def noise(self) -> Mix:
        self._draws += 1
        return Mix.of("noise", self._draws - 1)

    def evaluate(self, latent: Mix, timestep: float, sigma: float) -> tuple[Mix, Mix]:
        """Return the latent, now as one stored term, and the guided velocity there."""
        index = len(self._inputs)
        stored, velocity = Mix.of("latent", index), Mix.of("conditional", index)
        if self._guidance_scale > 1:
            unconditional = Mix.of("unconditional", index)
            velocity = unconditional + self._guidance_scale * (velocity - unconditional)
        self._inputs.append(latent)
        self._timesteps.append(timestep)
        self._denoised.append(stored - sigma * velocity)
        return stored, velocity

    def finish(self, clean: Mix) -> Plan:
        start, *results = [*self._inputs, clean]
        return Plan(
            start.terms,
            tuple(
                Evaluation(timestep, self._guidance_scale > 1, result.terms, denoised.terms)
                for timestep, result, denoised in zip(self._timesteps, results, self._denoised, strict=True)
            ),
        )
