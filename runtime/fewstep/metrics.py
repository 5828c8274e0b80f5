"""How far one array is from another."""

import math

import numpy as np
from numpy.typing import ArrayLike

# Equal pictures score this, so that means and JSON stay finite.
MAX_PSNR = 100.0


def psnr(picture: ArrayLike, reference: ArrayLike) -> float:
    """Peak signal-to-noise ratio in dB, of pictures with values from 0 to 255."""
    error = float(np.mean(np.square(np.asarray(picture, np.float64) - np.asarray(reference, np.float64))))
    return min(10 * math.log10(255**2 / error), MAX_PSNR) if error else MAX_PSNR


def relative_error(array: ArrayLike, reference: ArrayLike) -> float:
    """The length of the difference over the length of the reference."""
    array, reference = np.asarray(array, np.float64), np.asarray(reference, np.float64)
    return float(np.linalg.norm(array - reference) / max(float(np.linalg.norm(reference)), 1e-30))
