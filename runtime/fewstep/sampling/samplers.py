"""Samplers: each is a pure function from noise levels to a plan."""

import functools
import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from fewstep.manifest.schedules import Schedule
from fewstep.sampling import schedules
from fewstep.sampling.plan import Mix, Plan, Recorder
from fewstep.sampling.schedules import Level


def euler(model: Recorder, levels: Sequence[Level]) -> Mix:
    x = model.noise()
    for now, then in pairwise(levels):
        x, velocity = model.evaluate(x, now.timestep, now.sigma)
        x = x + (then.sigma - now.sigma) * velocity
    return x


def lcm(model: Recorder, levels: Sequence[Level]) -> Mix:
    """Multistep consistency sampling (Song et al. 2023, algorithm 1): denoise fully, then add fresh noise."""
    x = model.noise()
    for now, then in pairwise(levels):
        x, velocity = model.evaluate(x, now.timestep, now.sigma)
        x = (1 - then.sigma) * (x - now.sigma * velocity) + then.sigma * model.noise()
    return x


def heun(model: Recorder, levels: Sequence[Level]) -> Mix:
    """Heun's method (Karras et al. 2022, algorithm 1); the last step is Euler's."""
    x = model.noise()
    for now, then in pairwise(levels):
        x, velocity = model.evaluate(x, now.timestep, now.sigma)
        if then.sigma > 0:
            _, ahead = model.evaluate(x + (then.sigma - now.sigma) * velocity, then.timestep, then.sigma)
            velocity = 0.5 * (velocity + ahead)
        x = x + (then.sigma - now.sigma) * velocity
    return x


def dpmpp_2m(model: Recorder, levels: Sequence[Level]) -> Mix:
    """DPM-Solver++(2M) (Lu et al. 2022, algorithm 2); the first and last steps are of first order."""
    x = model.noise()
    earlier: tuple[float, Mix] | None = None
    for now, then in pairwise(levels):
        x, velocity = model.evaluate(x, now.timestep, now.sigma)
        clean = estimate = x - now.sigma * velocity
        if earlier and then.sigma > 0 and _log_snr(now.sigma) > _log_snr(earlier[0]):
            ratio = (_log_snr(then.sigma) - _log_snr(now.sigma)) / (_log_snr(now.sigma) - _log_snr(earlier[0]))
            estimate = clean + ratio / 2 * (clean - earlier[1])
        kept = then.sigma / now.sigma
        x = kept * x + (1 - kept) * estimate
        earlier = now.sigma, clean
    return x


def _log_snr(sigma: float) -> float:
    return math.log((1 - sigma) / sigma) if sigma < 1 else -math.inf


class Sampler(NamedTuple):
    run: Callable[[Recorder, Sequence[Level]], Mix]
    diffusers_levels: Callable[[Schedule, int, float], list[Level]]


SAMPLERS = {
    "euler": Sampler(euler, schedules.flow_match_levels),
    "lcm": Sampler(lcm, schedules.flow_match_levels),
    "heun": Sampler(heun, schedules.flow_match_levels),
    "dpmpp_2m": Sampler(dpmpp_2m, schedules.dpm_solver_levels),
}


@functools.lru_cache(maxsize=64)
def sampler_plan(
    trained: Schedule,
    sampler: str,
    schedule: str,
    steps: int,
    shift: float,
    sigmas: tuple[float, ...] | None,
    guidance_scale: float,
) -> Plan:
    if sigmas is not None:
        levels = schedules.shifted_levels(trained, sigmas, shift)
    elif schedule == "even":
        levels = schedules.even_levels(trained, steps, shift)
    else:
        levels = SAMPLERS[sampler].diffusers_levels(trained, steps, shift)
    recorder = Recorder(guidance_scale)
    return recorder.finish(SAMPLERS[sampler].run(recorder, levels))
