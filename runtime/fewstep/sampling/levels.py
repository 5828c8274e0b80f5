"""Noise levels, and the curves that space them."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ratios = NDArray[np.float64]
# Falling ratios of noise to signal, given the greatest, the least and their number.
Curve = Callable[[float, float, int], Ratios]


class NoiseLevel(NamedTuple):
    """A latent at this level is `(1 - sigma) * clean + sigma * noise`, whatever scale its network takes it at."""

    sigma: float
    timestep: float
    # DDIM and PNDM step by a fixed number of timesteps. These are the sigmas that far above and below.
    stride: tuple[float, float] | None = None

    @classmethod
    def at_ratio(cls, ratio: float, timestep: float) -> "NoiseLevel":
        return cls(float(ratio / (1 + ratio)), float(timestep))

    @property
    def ratio(self) -> float:
        """Of noise to signal, which is what Karras et al. call sigma."""
        return self.sigma / (1 - self.sigma)

    @property
    def log_snr(self) -> float:
        """The logarithm of the ratio of signal to noise."""
        return math.inf if self.sigma == 0 else -math.inf if self.sigma >= 1 else -math.log(self.ratio)

    def log_snr_rise(self, then: "NoiseLevel") -> float:
        """The length of a step to `then`. Two levels may both have been rounded to pure noise."""
        return 0.0 if then.sigma == self.sigma else then.log_snr - self.log_snr


CLEAN = NoiseLevel(0.0, 0.0)


def karras_ratios(high: float, low: float, count: int, rho: float = 7) -> Ratios:
    """Karras et al. 2022, eq. 5."""
    return np.linspace(high ** (1 / rho), low ** (1 / rho), count) ** rho


def exponential_ratios(high: float, low: float, count: int) -> Ratios:
    return np.geomspace(high, low, count)


def beta_ratios(high: float, low: float, count: int) -> Ratios:
    """Quantiles of the beta distribution with both parameters 0.6 (Lee et al. 2024), which crowd at both ends."""
    return low + (high - low) * np.interp(np.linspace(1, 0, count), *_beta_distribution())


@functools.cache
def _beta_distribution() -> tuple[Ratios, Ratios]:
    """Return probabilities and their quantiles. The density has a pole at each end, and none over `x ** 0.6`."""
    quantiles = np.linspace(0, 0.5**0.6, 8192) ** (1 / 0.6)
    density = (1 - quantiles) ** -0.4
    mass = np.cumsum([0, *(density[1:] + density[:-1])])
    lower = mass / mass[-1] / 2
    return np.append(lower, 1 - lower[-2::-1]), np.append(quantiles, 1 - quantiles[-2::-1])


CURVES: dict[str, Curve] = {"karras": karras_ratios, "exponential": exponential_ratios, "beta": beta_ratios}
