"""Samplers: each is a pure function from noise levels to a weighted sum, for flow and for diffusion models."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from fewstep.manifest.schedules import BetaSchedule, ConsistencySchedule
from fewstep.sampling.betas import level_at
from fewstep.sampling.levels import NoiseLevel
from fewstep.sampling.plan import Mix
from fewstep.sampling.recorder import Recorder


def euler(model: Recorder, levels: Sequence[NoiseLevel]) -> Mix:
    x = model.start()
    for now, then in pairwise(levels):
        x, velocity = model.evaluate(x, now.timestep, now.sigma)
        x = x + (then.sigma - now.sigma) * velocity
    return _at_unit_signal(x, levels[-1])


def euler_ancestral(model: Recorder, levels: Sequence[NoiseLevel]) -> Mix:
    """Euler's step, with as much of the noise drawn afresh as ancestral sampling does (Ho et al. 2020)."""
    x = model.start()
    for now, then in pairwise(levels):
        x, velocity = model.evaluate(x, now.timestep, now.sigma)
        clean, noise = x - now.sigma * velocity, x + (1 - now.sigma) * velocity
        rho = _noise_correlation(now, then)
        x = (1 - then.sigma) * clean + then.sigma * (rho * noise + math.sqrt(1 - rho**2) * model.noise())
    return _at_unit_signal(x, levels[-1])


def _noise_correlation(now: NoiseLevel, then: NoiseLevel) -> float:
    """How much of the noise at one level comes from the level before, in ancestral sampling."""
    return math.exp(-max(now.log_snr_rise(then), 0))


def _at_unit_signal(x: Mix, level: NoiseLevel) -> Mix:
    """Where noise is left, diffusers' Euler and Heun schedulers give the whole clean latent plus that noise."""
    return 1 / (1 - level.sigma) * x


def lcm(model: Recorder, levels: Sequence[NoiseLevel]) -> Mix:
    """Multistep consistency sampling (Song et al. 2023, algorithm 1): denoise fully, then add fresh noise."""
    x = model.start()
    for now, then in pairwise(levels):
        x, velocity = model.evaluate(x, now.timestep, now.sigma)
        clean = model.clipped(x - now.sigma * velocity)
        if isinstance(model.trained, BetaSchedule):
            # The boundary condition of Luo et al. 2023, for data of standard deviation 1/2.
            skip = 1 / (1 + (2 * now.timestep * model.trained.timestep_scaling) ** 2)
            clean = math.sqrt(1 - skip) * clean + skip * model.scale(now.sigma) * x
        x = (1 - then.sigma) * clean + then.sigma * model.noise()
    return x


def consistency(model: Recorder, levels: Sequence[NoiseLevel]) -> Mix:
    """As `lcm`, for a model whose scalings already hold the boundary condition. Its least noise is the last level."""
    assert isinstance(model.trained, ConsistencySchedule)
    x, least = model.start(), levels[-1].ratio
    for now, then in pairwise(levels):
        x, velocity = model.evaluate(x, now.timestep, now.sigma)
        clean = model.clipped(x - now.sigma * velocity)
        x = (1 - then.sigma) * (clean + model.trained.noise_scale * math.sqrt(then.ratio**2 - least**2) * model.noise())
    return clean


def ddpm(model: Recorder, levels: Sequence[NoiseLevel]) -> Mix:
    """Ancestral sampling (Ho et al. 2020, algorithm 2), written with the posterior of its eq. 7."""
    assert isinstance(model.trained, BetaSchedule)
    x = model.scale(levels[0].sigma) * model.start()
    for now, then in pairwise(levels):
        x, output = model.predict(x, now.timestep, now.sigma)
        clean = model.clipped(_clean(model, x, output, now.sigma))
        noise_now, noise_then = ((level.sigma * model.scale(level.sigma)) ** 2 for level in (now, then))
        alpha = (1 - noise_now) / (1 - noise_then)
        x = 1 / noise_now * (math.sqrt(1 - noise_then) * (1 - alpha) * clean + math.sqrt(alpha) * noise_then * x)
        if now.timestep > 0:
            variance = (1 - alpha) * (1 if model.trained.large_variance else noise_then / noise_now)
            x += math.sqrt(max(variance, 0)) * model.noise()
    return x


def heun(model: Recorder, levels: Sequence[NoiseLevel]) -> Mix:
    """Heun's method (Karras et al. 2022, algorithm 1); the last step is Euler's."""
    x = model.start()
    for now, then in pairwise(levels):
        x, velocity = _evaluate_clipped(model, x, now)
        if then.sigma > 0:
            _, ahead = _evaluate_clipped(model, x + (then.sigma - now.sigma) * velocity, then)
            # Diffusion models average their two estimates of the noise, and flow models those of the velocity.
            share = (1 - then.sigma) / (1 - now.sigma) if isinstance(model.trained, BetaSchedule) else 1.0
            velocity = velocity + share / 2 * (ahead - velocity)
        x = x + (then.sigma - now.sigma) * velocity
    return _at_unit_signal(x, levels[-1])


def _evaluate_clipped(model: Recorder, x: Mix, level: NoiseLevel) -> tuple[Mix, Mix]:
    x, velocity = model.evaluate(x, level.timestep, level.sigma)
    clean = x - level.sigma * velocity
    return x, velocity + 1 / level.sigma * (clean - model.clipped(clean))


def ddim(model: Recorder, levels: Sequence[NoiseLevel]) -> Mix:
    """Song et al. 2021, eq. 12 and 16. Latents keep the network's scale: a stride may miss the next level."""
    x = model.scale(levels[0].sigma) * model.start()
    for now in levels[:-1]:
        assert now.stride
        x, output = model.predict(x, now.timestep, now.sigma)
        clean, target = _clean(model, x, output, now.sigma), now.stride[1]
        # As in diffusers, clipping leaves the estimate of the noise as it was.
        change = (1 - target) * (model.clipped(clean) - clean)
        if model.recipe.eta:
            fresh = model.recipe.eta * math.sqrt(1 - _noise_correlation(now, NoiseLevel(target, 0.0)) ** 2)
            noise = clean + model.velocity(x, output, now.sigma)
            change += target * ((math.sqrt(1 - fresh**2) - 1) * noise + fresh * model.noise())
        x = _ddim_step(model, x, output, now.sigma, target) + model.scale(target) * change
    return x


def tcd(model: Recorder, levels: Sequence[NoiseLevel]) -> Mix:
    """Zheng et al. 2024: step past the next timestep by `eta` of it, then add the noise that leads back to it."""
    assert isinstance(model.trained, BetaSchedule)
    x = model.scale(levels[0].sigma) * model.start()
    for now, then in pairwise(levels):
        x, output = model.predict(x, now.timestep, now.sigma)
        if then is levels[-1] or not model.recipe.eta:
            x = _ddim_step(model, x, output, now.sigma, then.sigma)
            continue
        # diffusers rounds this product down in fp32.
        past = level_at(model.trained, math.floor(np.float32(1 - model.recipe.eta) * np.float32(then.timestep))).sigma
        signal = min(1.0, (1 - then.sigma) * model.scale(then.sigma) / ((1 - past) * model.scale(past)))
        x = signal * _ddim_step(model, x, output, now.sigma, past) + math.sqrt(1 - signal**2) * model.noise()
    return x


def _clean(model: Recorder, x: Mix, output: Mix, sigma: float) -> Mix:
    return 1 / model.scale(sigma) * x - sigma * model.velocity(x, output, sigma)


# By the number of earlier outputs, the newest first.
_ADAMS_BASHFORTH = ([1], [3 / 2, -1 / 2], [23 / 12, -16 / 12, 5 / 12], [55 / 24, -59 / 24, 37 / 24, -9 / 24])


def pndm(model: Recorder, levels: Sequence[NoiseLevel]) -> Mix:
    """The linear multistep method of Liu et al. 2022. Its second evaluation corrects the first step."""
    x = first = model.scale(levels[0].sigma) * model.start()
    outputs: list[Mix] = []
    for index, now in enumerate(levels[:-1]):
        assert now.stride
        x, output = model.predict(x, now.timestep, now.sigma)
        if index == 1:
            x = _ddim_step(model, first, 0.5 * (output + outputs[0]), now.stride[0], now.sigma)
        else:
            first, outputs = x, [output, *outputs[:3]]
            terms = (weight * past for weight, past in zip(_ADAMS_BASHFORTH[len(outputs) - 1], outputs, strict=True))
            x = _ddim_step(model, x, sum(terms, Mix({})), now.sigma, now.stride[1])
    return x


def _ddim_step(model: Recorder, x: Mix, output: Mix, sigma: float, target: float) -> Mix:
    return model.scale(target) * (1 / model.scale(sigma) * x + (target - sigma) * model.velocity(x, output, sigma))
