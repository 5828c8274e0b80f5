"""Samplers that reach a higher order by reusing their earlier evaluations.

They integrate over the log-SNR, and `h` is a step's length in it.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fewstep.manifest.schedules import BetaSchedule, ConsistencySchedule, Solver
from fewstep.sampling.levels import NoiseLevel
from fewstep.sampling.plan import Mix
from fewstep.sampling.recorder import Recorder

# diffusers lowers the order of the last steps of DPM-Solver++ and DEIS only if there are fewer than this.
_FEW_STEPS = 15
# A schedule that ends on its least sigma has a last step of no length, but for rounding.
_NO_STEP = 1e-9


class _Estimate(NamedTuple):
    log_snr: float
    value: Mix


def dpmpp(model: Recorder, levels: Sequence[NoiseLevel], *, third_order: bool = False, sde: bool = False) -> Mix:
    """Multistep DPM-Solver++ (Lu et al. 2022, algorithm 2), for the ODE or the SDE."""
    x, solver, history = model.start(), _solver(model), list[_Estimate]()
    for left, (now, then) in _countdown(levels):
        x, velocity = model.evaluate(x, now.timestep, now.sigma)
        estimate = x - now.sigma * velocity
        order = _lowered(model, 3 if third_order else min(solver.order, 2), left)
        order = 1 if left == 1 and solver.euler_at_final else order
        history, h = _recent(history, now, estimate), now.log_snr_rise(then)
        if len(used := _usable(history, order, h)) > 1:
            estimate += _dpmpp_correction(used, h, sde=sde, midpoint=solver.kind != "heun")
        decay = math.exp(-h) if sde else 1.0
        x_weight = then.sigma / now.sigma * decay
        x = x_weight * x + (1 - then.sigma - x_weight * (1 - now.sigma)) * estimate
        if sde:
            x += then.sigma * math.sqrt(max(0, 1 - decay**2)) * model.noise()
    return _final(model, x, levels[-1])


def _dpmpp_correction(history: Sequence[_Estimate], h: float, *, sde: bool, midpoint: bool) -> Mix:
    """Return what the higher orders add to the newest estimate of the clean latent."""
    slopes = [h / (new.log_snr - old.log_snr) * (new.value - old.value) for new, old in pairwise(history)]
    g = 2 * h if sde else h
    gain = -math.expm1(-g)
    if len(slopes) == 1:
        return (0.5 if midpoint else 1 / gain - 1 / g) * slopes[0]
    span = history[0].log_snr - history[2].log_snr
    bend = slopes[0] - slopes[1]
    slope = slopes[0] + (history[0].log_snr - history[1].log_snr) / span * bend
    # The half has the other sign in diffusers' SDE.
    curvature = (gain - g) / g**2 + (-0.5 if sde else 0.5)
    return (1 / gain - 1 / g) * slope + curvature / gain * h / span * bend


def unipc(model: Recorder, levels: Sequence[NoiseLevel]) -> Mix:
    """UniPC (Zhao et al. 2023): each evaluation first corrects the step that led to it."""
    x, solver, history = model.start(), _solver(model), list[_Estimate]()
    # The last step's correction is the first of these, plus the second times the next estimate.
    correction, share = Mix({}), 0.0
    for left, (now, then) in _countdown(levels):
        x, velocity = model.evaluate(x, now.timestep, now.sigma)
        clean = x - now.sigma * velocity
        if model.recipe.steps - left - 1 not in solver.uncorrected:
            x += correction + share * clean
        history, h = _recent(history, now, clean), now.log_snr_rise(then)
        x_weight = then.sigma / now.sigma
        x, correction, share = x_weight * x + (1 - x_weight) * clean, Mix({}), 0.0
        if used := _usable(history, min(solver.order, left) if solver.lower_order_final else solver.order, h):
            places = np.array([(each.log_snr - now.log_snr) / h for each in used[1:]] + [1.0])
            slopes = [1 / place * (each.value - clean) for each, place in zip(used[1:], places, strict=False)]
            predictor, corrector = ((1 - then.sigma) * each for each in _unipc_weights(places, h, solver))
            prediction, share = _weighted(predictor, slopes), corrector[-1]
            x, correction = x + prediction, _weighted(corrector, [*slopes, -1.0 * clean]) - prediction
    return _final(model, x, levels[-1])


def _unipc_weights(places: np.ndarray, h: float, solver: Solver) -> tuple[np.ndarray, np.ndarray]:
    """Return the predictor's and the corrector's weights. Where one has a single weight, the paper fixes it."""
    order, phi, moments = len(places), math.expm1(-h), []
    for power in range(1, order + 1):
        phi = phi / -h - 1 / math.factorial(power)
        moments.append(-phi * math.factorial(power))
    powers, fixed = np.vander(places, increasing=True).T, np.array([h if solver.kind == "bh1" else -math.expm1(-h)]) / 2
    predictor = fixed if order == 2 else np.linalg.solve(powers[:-1, :-1], moments[:-1])
    return predictor, fixed if order == 1 else np.linalg.solve(powers, moments)


def deis(model: Recorder, levels: Sequence[NoiseLevel]) -> Mix:
    """DEIS (Zhang and Chen 2023): integrate a polynomial in the log-SNR through the last estimates of the noise."""
    x, history = model.start(), list[_Estimate]()
    for left, (now, then) in _countdown(levels):
        x, velocity = model.evaluate(x, now.timestep, now.sigma)
        history, h = _recent(history, now, x + (1 - now.sigma) * velocity), now.log_snr_rise(then)
        moments = [then.ratio - now.ratio]
        used = _usable(history, _lowered(model, _solver(model).order, left), h) or history[:1]
        for power in range(1, len(used)):
            moments.append(then.ratio * h**power + power * moments[-1])  # by parts
        places = [each.log_snr - now.log_snr for each in used]
        weights = np.linalg.solve(np.vander(places, increasing=True).T, moments)
        x = (1 - then.sigma) * (1 / (1 - now.sigma) * x + _weighted(weights, [each.value for each in used]))
    return _final(model, x, levels[-1])


def _solver(model: Recorder) -> Solver:
    assert not isinstance(model.trained, ConsistencySchedule)
    return model.trained.solver


def _countdown(levels: Sequence[NoiseLevel]) -> Iterator[tuple[int, tuple[NoiseLevel, NoiseLevel]]]:
    """Pair each step with the number that are left, itself included."""
    return zip(range(len(levels) - 1, 0, -1), pairwise(levels), strict=True)


def _lowered(model: Recorder, order: int, left: int) -> int:
    return min(order, left) if _solver(model).lower_order_final and model.recipe.steps < _FEW_STEPS else order


def _recent(history: Sequence[_Estimate], level: NoiseLevel, value: Mix) -> list[_Estimate]:
    """Put a new estimate first. One from pure noise, or from the same level, gives no slope and is dropped."""
    return [_Estimate(level.log_snr, value), *(old for old in history[:2] if -math.inf < old.log_snr < level.log_snr)]


def _usable(history: list[_Estimate], order: int, h: float) -> list[_Estimate]:
    """Nothing is extrapolated over a step of no length, or from pure noise, or to none."""
    return history[:order] if _NO_STEP < h < math.inf else []


def _weighted(weights: np.ndarray, values: Sequence[Mix]) -> Mix:
    return sum((weight * value for weight, value in zip(weights.tolist(), values, strict=True)), Mix({}))


def _final(model: Recorder, x: Mix, level: NoiseLevel) -> Mix:
    """Where noise is left, diffusers decodes the latent at the scale that its scheduler holds it at."""
    return (model.scale(level.sigma) if isinstance(model.trained, BetaSchedule) else 1 / (1 - level.sigma)) * x
