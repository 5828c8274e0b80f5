"""Choosing which of the reference's evaluations to make, and with which branches, without running a network."""

import functools
import math
import random
from statistics import mode
from typing import NamedTuple

import numpy as np

from fewstep.sampling.plan import TermKey
from fewstep_calibration.tune.bands import Floats
from fewstep_calibration.tune.recording import Recording
from fewstep_calibration.tune.regression import RIDGES, grams, regress, with_ridge

# The index in the reference of each evaluation that is made, and whether it is guided.
Choice = tuple[tuple[int, bool], ...]

_MOVES_PER_EVALUATION = 250


class Strategy(NamedTuple):
    """What the search cannot tell from a recording, and so takes as given."""

    growth: float = 30.0  # how much more an error at the first step matters than one at the last
    skips_guidance: bool = False  # whether it trades unconditional branches for more steps


class Search:
    """Estimates a choice's error from how well its outputs predict the reference's latents."""

    def __init__(self, recording: Recording, guidance_offset: float = 0.0) -> None:
        self._count = count = recording.length
        samples = _with_common_weights(recording, guidance_offset)
        keys = {key: at for at, key in enumerate(samples)}
        self._latents = np.array([keys["latent", index] for index in range(count + 1)])
        # The columns that an evaluation adds, by what is spent on it. Only a whole one has its operations.
        self._options = list[list[list[int]]]()
        for index, made in enumerate(recording.plans[0].evaluations):
            whole = [at for (source, own), at in keys.items() if own == index and source != "latent"]
            self._options.append([[], *[[keys["conditional", index]]] * made.guided, whole])
        each = grams(list(samples.values()))
        coarse = [column for options in self._options[::3] for column in options[-1]]
        columns = np.array([self._latents[0], *coarse, self._latents[-1]])
        counts = regress(each[:, columns][:, :, columns], np.ones((len(each), 1))).counts
        self._gram = with_ridge(np.tensordot(counts / counts.sum(), each, 1), RIDGES[0])

    def best(self, budget: int, strategy: Strategy) -> Choice:
        """Anneal toward the best choice within a budget."""
        rng, error = random.Random(0), functools.cache(functools.partial(self._log_error, growth=strategy.growth))
        unit = 1 if strategy.skips_guidance else len(self._options[0]) - 1
        best = current = self._spread(budget)
        moves = _MOVES_PER_EVALUATION * self._count
        for move in range(moves):
            changed = self._changed(current, budget, unit, rng)
            if error(changed) - error(current) < 0.2 * (1 - move / moves) ** 2 * rng.expovariate(1):
                current = changed
                best = min(best, current, key=error)
        if sum(best) < budget:  # whole evaluations leave one pass of an odd budget
            more = ((*best[:at], 1, *best[at + 1 :]) for at in range(self._count) if not best[at])
            best = min(more, key=error, default=best)
        return tuple((index, option == 2) for index, option in enumerate(best) if option)

    def _log_error(self, chosen: tuple[int, ...], growth: float) -> float:
        indices = np.flatnonzero(chosen)
        added = [self._options[index][chosen[index]] for index in indices]
        columns = np.array([self._latents[0], *(column for columns in added for column in columns)])
        following = np.append(indices[1:], self._count)
        targets, rows = self._latents[following], self._gram[columns]
        # One Cholesky factor solves every step's regression, since each step's columns start with the last one's.
        explained = np.cumsum(np.linalg.solve(np.linalg.cholesky(rows[:, columns]), rows[:, targets]) ** 2, axis=0)
        errors = self._gram[targets, targets] - explained[np.cumsum([len(a) for a in added]), np.arange(len(added))]
        # An input's error matters by how many steps its evaluation stands for, and by how long it has to grow.
        spans = np.append((following[1:] - indices[:-1]) / 2 * 4 / self._count, 1)
        gains = spans * growth ** (1 - following / self._count)
        return math.log(float(gains**2 @ np.maximum(errors, 0)) + 1e-30)

    def _spread(self, budget: int) -> tuple[int, ...]:
        """Whole evaluations at even distances."""
        made = min(self._count, budget // max(len(options) - 1 for options in self._options))
        indices = {at * self._count // made for at in range(made)}
        return tuple((len(options) - 1) * (index in indices) for index, options in enumerate(self._options))

    def _changed(self, chosen: tuple[int, ...], budget: int, unit: int, rng: random.Random) -> tuple[int, ...]:
        """Move an evaluation by a step, or spend more on one and less on others. The first stays whole."""
        changed, at = list(chosen), rng.randrange(1, self._count)
        near = min(max(at + rng.choice((-1, 1)), 1), self._count - 1)
        if rng.random() < 0.5:
            changed[at], changed[near] = changed[near], changed[at]
        else:
            changed[at] += max(unit, rng.randint(1, 2))
        changed = [min(option, len(options) - 1) for options, option in zip(self._options, changed, strict=True)]
        while sum(changed) > budget:
            changed[rng.choice([index for index in range(1, self._count) if changed[index]])] -= unit
        return tuple(changed)


def _with_common_weights(recording: Recording, guidance_offset: float) -> dict[TermKey, Floats]:
    """Return samples that one set of weights suits: those of one shift, with guidance in place of the second branch."""
    shift = mode(picture.shift for picture in recording.pictures)
    rows = [at for at, picture in enumerate(recording.pictures) if picture.shift == shift]
    scales = np.array([recording.pictures[at].guidance_scale for at in rows], np.float32)[:, None, None]
    samples = {key: all_rows[rows] for key, all_rows in recording.samples.items()}
    for (source, index), output in samples.items():
        if source == "unconditional":
            output += (scales + guidance_offset) * (samples["conditional", index] - output)
    return samples
