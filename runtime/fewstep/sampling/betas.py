"""The levels that diffusers' schedulers visit for a variance-preserving model. Each has a grid of its own."""

import functools
from collections.abc import Callable, Sequence

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from fewstep.errors import invalid
from fewstep.manifest.schedules import BetaSchedule
from fewstep.sampling.levels import CLEAN, CURVES, NoiseLevel, Ratios

Schedule = Callable[[BetaSchedule, int], list[NoiseLevel]]


def trailing(levels: Schedule) -> Schedule:
    """The even schedule, which starts at the last timestep, is diffusers' trailing one."""
    return lambda trained, steps: levels(msgspec.structs.replace(trained, spacing="trailing"), steps)


def levels_at(trained: BetaSchedule, timesteps: ArrayLike) -> list[NoiseLevel]:
    return _levels(_ratios_at(trained, timesteps), timesteps)


def exact_levels_at(trained: BetaSchedule, timesteps: ArrayLike) -> list[NoiseLevel]:
    """For the schedulers that work in shares of signal, and so reach pure noise at a terminal SNR of zero."""
    return [*(level_at(trained, timestep) for timestep in np.asarray(timesteps, float).tolist()), CLEAN]


def levels_at_ratios(trained: BetaSchedule, ratios: Sequence[float]) -> list[NoiseLevel]:
    return _levels(ratios, _timesteps_at(_ratios(trained), ratios))[:-1]


def level_at(trained: BetaSchedule, timestep: float) -> NoiseLevel:
    shares = _signal(trained)
    share = np.interp(timestep, np.arange(len(shares)), shares)
    return NoiseLevel(float((1 - share) ** 0.5 / (share**0.5 + (1 - share) ** 0.5)), timestep)


def least_level(trained: BetaSchedule) -> NoiseLevel:
    return level_at(trained, 0.0)


def final_level(trained: BetaSchedule) -> NoiseLevel:
    return CLEAN if trained.solver.final_sigma == "zero" else least_level(trained)


def euler_levels(trained: BetaSchedule, steps: int) -> list[NoiseLevel]:
    return levels_at(trained, _timesteps(trained, steps, "linspace").astype(np.float32))


def euler_curve_levels(trained: BetaSchedule, steps: int, curve: str) -> list[NoiseLevel]:
    ends = _ratios_at(trained, _timesteps(trained, steps, "linspace")[[0, -1]])
    return levels_at_ratios(trained, [*CURVES[curve](ends[0], ends[1], steps), 0.0])


def multistep_levels(trained: BetaSchedule, steps: int) -> list[NoiseLevel]:
    if trained.spacing == "trailing":
        return levels_at(trained, _timesteps(trained, steps, "trailing"))
    return levels_at(trained, _timesteps(trained, steps + 1, "linspace").round()[:-1])


def multistep_curve_levels(trained: BetaSchedule, steps: int, curve: str) -> list[NoiseLevel]:
    """These schedulers take whole timesteps: they round those of Karras's curve, and truncate the others."""
    if curve == "karras":
        ratios = CURVES[curve](_ratios(trained)[-1], _ratios(trained)[0], steps)
        return _levels(ratios, _timesteps_at(_ratios(trained), ratios).round())
    # Whether the first is the last timestep or the one before turns on diffusers' rounding in fp32.
    table = _ratios(trained, np.float32)
    ratios = CURVES[curve](table[-1].item(), table[0].item(), steps)
    return _levels(ratios, np.floor(_timesteps_at(table, ratios)))


def ddpm_levels(trained: BetaSchedule, steps: int) -> list[NoiseLevel]:
    return exact_levels_at(trained, _timesteps(trained, steps, "leading").round())


def ddim_levels(trained: BetaSchedule, steps: int) -> list[NoiseLevel]:
    return _strided_levels(trained, steps, ddim_final_level(trained))


def pndm_levels(trained: BetaSchedule, steps: int) -> list[NoiseLevel]:
    return _strided_levels(trained, steps, pndm_final_level(trained))


def ddim_final_level(trained: BetaSchedule) -> NoiseLevel:
    return least_level(trained) if trained.ends_clean is False else CLEAN


def pndm_final_level(trained: BetaSchedule) -> NoiseLevel:
    return CLEAN if trained.ends_clean else least_level(trained)


def with_strides(_: BetaSchedule, levels: list[NoiseLevel]) -> list[NoiseLevel]:
    """Levels that the caller chose have no fixed stride, and step to their neighbours."""
    neighbours = zip([levels[0], *levels], levels, levels[1:], strict=False)
    strided = [now._replace(stride=now.stride or (above.sigma, below.sigma)) for above, now, below in neighbours]
    return [*strided, levels[-1]]


def with_second_level_twice(trained: BetaSchedule, levels: list[NoiseLevel]) -> list[NoiseLevel]:
    """PNDM evaluates there once to correct its first step, and once to take its second."""
    levels = with_strides(trained, levels)
    return [*levels[:2], *levels[1:]] if len(levels) > 2 else levels


def lcm_levels(trained: BetaSchedule, steps: int, strength: float = 1.0) -> list[NoiseLevel]:
    """Skip evenly along the grid that the model was distilled on (Luo et al. 2023), or along its cleaner part."""
    count, stride = int(trained.distilled_steps * strength), trained.train_timesteps // trained.distilled_steps
    if steps > count:
        way_out = "Use fewer steps" + ", or a higher strength" * (strength < 1)
        raise invalid("num_inference_steps", steps, f"this sampler has {count} timesteps to pick from. {way_out}")
    picked = count - np.floor(np.linspace(0, count, steps, endpoint=False)).astype(int)
    span = trained.distilled_timesteps or stride * trained.distilled_steps
    return exact_levels_at(trained, np.ceil(picked * span / trained.distilled_steps) - 1)


def lcm_even_levels(trained: BetaSchedule, steps: int) -> list[NoiseLevel]:
    span = trained.distilled_timesteps or trained.train_timesteps
    known = BetaSchedule(span, trained.betas, trained.curve, trained.prediction, distilled_steps=1)
    return exact_levels_at(trained, _timesteps(known, steps, "trailing"))


def _strided_levels(trained: BetaSchedule, steps: int, final: NoiseLevel) -> list[NoiseLevel]:
    stride, levels = trained.train_timesteps // steps, []
    for level in ddpm_levels(trained, steps)[:-1]:
        above = level_at(trained, level.timestep + stride)
        below = final if level.timestep < stride else level_at(trained, level.timestep - stride)
        levels.append(level._replace(stride=(above.sigma, below.sigma)))
    return [*levels, final]


def _timesteps(trained: BetaSchedule, steps: int, default_spacing: str) -> NDArray[np.float64]:
    total, spacing = trained.train_timesteps, trained.spacing or default_spacing
    if steps > total:
        raise invalid("num_inference_steps", steps, f"the model has only {total} timesteps. Use fewer")
    if spacing == "linspace":
        return np.linspace(0, total - 1, steps)[::-1]
    if spacing == "leading":
        return np.arange(steps, dtype=np.float64)[::-1] * (total // steps) + trained.steps_offset
    # At some counts, such as 61, rounding makes diffusers add a timestep of -1.
    return np.arange(total, 0, -total / steps).round()[:steps] - 1


@functools.lru_cache(maxsize=8)
def _signal(trained: BetaSchedule) -> NDArray[np.float64]:
    """The share of the variance that is signal at each timestep, from fp32 betas as in diffusers."""
    shares = np.cumprod(1 - _betas(trained), dtype=np.float64)
    if trained.zero_terminal_snr:  # Lin et al. 2024, algorithm 1
        roots = np.sqrt(shares)
        return np.square((roots - roots[-1]) * roots[0] / (roots[0] - roots[-1]))
    return shares


def _betas(trained: BetaSchedule) -> NDArray[np.float32]:
    if trained.curve == "squaredcos_cap_v2":  # Nichol and Dhariwal 2021, eq. 17
        shares = np.cos((np.linspace(0, 1, trained.train_timesteps + 1) + 0.008) / 1.008 * np.pi / 2) ** 2
        return np.minimum(1 - shares[1:] / shares[:-1], 0.999).astype(np.float32)
    power = 2 if trained.curve == "scaled_linear" else 1
    low, high = (beta ** (1 / power) for beta in trained.betas)
    return np.linspace(low, high, trained.train_timesteps, dtype=np.float32) ** power


def _ratios(trained: BetaSchedule, dtype: type[np.floating] = np.float64) -> Ratios:
    """The ratio of noise to signal at each timestep. diffusers keeps it finite with this floor."""
    shares = np.where(_signal(trained) > 0, _signal(trained), 2**-24).astype(dtype)
    return np.sqrt((1 - shares) / shares)


def _ratios_at(trained: BetaSchedule, timesteps: ArrayLike) -> Ratios:
    return np.interp(np.asarray(timesteps, float), np.arange(trained.train_timesteps), _ratios(trained))


def _timesteps_at(table: Ratios, ratios: ArrayLike) -> NDArray[np.float64]:
    """`table` has the ratio at each timestep."""
    return np.interp(np.log(np.maximum(ratios, 1e-10)), np.log(table), np.arange(len(table)))


def _levels(ratios: ArrayLike, timesteps: ArrayLike) -> list[NoiseLevel]:
    return [*map(NoiseLevel.at_ratio, np.asarray(ratios), np.asarray(timesteps)), CLEAN]
