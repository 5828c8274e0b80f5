"""Choosing which of the reference's evaluations to make, and with which branches, without running a network."""

import functools
import math
import random

import numpy as np

from fewstep_calibration.tune.recording import Recording
from fewstep_calibration.tune.regression import grams, regress, with_noise

# The index in the reference of each evaluation that is made, and whether it is guided.
Choice = tuple[tuple[int, bool], ...]

_MOVES_PER_EVALUATION = 250


class Search:
    """Estimates a choice's error from how well its outputs predict the reference's latents."""

    def __init__(self, recording: Recording) -> None:
        self._count = count = len(recording.plan.evaluations)
        keys = {key: at for at, key in enumerate(recording.samples)}
        self._latents = np.array([keys["latent", index] for index in range(count + 1)])
        # The columns that an evaluation adds when it is skipped, unguided and guided. Their number is its cost.
        self._options = [
            [[], *([keys[key] for key in recording.outputs(index, guided)] for guided in sorted({False, made.guided}))]
            for index, made in enumerate(recording.plan.evaluations)
        ]
        each = grams(list(recording.samples.values()))
        coarse = [column for options in self._options[::3] for column in options[-1]]
        columns = [self._latents[0], *coarse, self._latents[-1]]
        _, shares = regress(each[:, columns][:, :, columns])
        self._gram = with_noise(np.tensordot(shares / shares.sum(), each, 1))

    def best(self, budget: int, growth: float) -> Choice:
        """Anneal toward the best choice within a budget, if errors grow by `growth` from the first step to the last."""
        rng, error = random.Random(0), functools.cache(functools.partial(self._log_error, growth=growth))
        best = current = self._spread(budget)
        moves = _MOVES_PER_EVALUATION * self._count
        for move in range(moves):
            changed = self._changed(current, budget, rng)
            if error(changed) - error(current) < 0.2 * (1 - move / moves) ** 2 * rng.expovariate(1):
                current = changed
                best = min(best, current, key=error)
        return tuple((index, option == 2) for index, option in enumerate(best) if option)

    def _log_error(self, chosen: tuple[int, ...], growth: float) -> float:
        indices = np.flatnonzero(chosen)
        added = [self._options[index][chosen[index]] for index in indices]
        columns = [self._latents[0], *(column for columns in added for column in columns)]
        following = np.append(indices[1:], self._count)
        targets, rows = self._latents[following], self._gram[columns]
        # One Cholesky factor solves every step's regression, since each step's columns start with the last one's.
        explained = np.cumsum(np.linalg.solve(np.linalg.cholesky(rows[:, columns]), rows[:, targets]) ** 2, axis=0)
        errors = self._gram[targets, targets] - explained[np.cumsum([len(a) for a in added]), np.arange(len(added))]
        # An input's error matters by how many steps its evaluation stands for, and by how long it has to grow.
        spans = np.append((following[1:] - indices[:-1]) / 2 * 4 / self._count, 1)
        gains = spans * growth ** (1 - following / self._count)
        return math.log(float(gains**2 @ np.maximum(errors, 0)) + 1e-30)

    def _cost(self, chosen: list[int]) -> int:
        return sum(len(options[option]) for options, option in zip(self._options, chosen, strict=True))

    def _spread(self, budget: int) -> tuple[int, ...]:
        """Whole evaluations at even distances."""
        made = min(self._count, budget // max(len(options[-1]) for options in self._options))
        indices = {at * self._count // made for at in range(made)}
        return tuple((len(options) - 1) * (index in indices) for index, options in enumerate(self._options))

    def _changed(self, chosen: tuple[int, ...], budget: int, rng: random.Random) -> tuple[int, ...]:
        """Move an evaluation by a step, or spend more on one and less on others. The first stays whole."""
        changed, at = list(chosen), rng.randrange(1, self._count)
        near = min(max(at + rng.choice((-1, 1)), 1), self._count - 1)
        if rng.random() < 0.5:
            changed[at], changed[near] = changed[near], changed[at]
        else:
            changed[at] += rng.randint(1, 2)
        changed = [min(option, len(options) - 1) for options, option in zip(self._options, changed, strict=True)]
        while self._cost(changed) > budget:
            changed[rng.choice([index for index in range(1, self._count) if changed[index]])] -= 1
        return tuple(changed)
