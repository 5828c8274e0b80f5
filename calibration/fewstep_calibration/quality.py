"""How close a set of pictures is to its references."""

from collections.abc import Iterable
from statistics import fmean

import msgspec
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray

from fewstep.metrics import psnr

_WINDOW = 7


class Quality(msgspec.Struct, frozen=True):
    """Means and minimums over pictures. PSNR is in dB."""

    psnr: float
    worst_psnr: float
    ssim: float
    worst_ssim: float
    each_psnr: tuple[float, ...]


def compare(pictures: Iterable[ArrayLike], references: Iterable[ArrayLike]) -> Quality:
    """Score each RGB picture against the reference in its position. Pairs may differ in size."""
    scores = [(psnr(*pair), ssim(*pair)) for pair in zip(pictures, references, strict=True)]
    psnrs, ssims = zip(*scores, strict=True)
    return Quality(fmean(psnrs), min(psnrs), fmean(ssims), min(ssims), psnrs)


def ssim(picture: ArrayLike, reference: ArrayLike) -> float:
    """Structural similarity (Wang et al. 2004) of values from 0 to 255, with scikit-image's default window."""
    x, y = np.asarray(picture, np.float64), np.asarray(reference, np.float64)
    side = min(_WINDOW, *x.shape[:2])

    def local_mean(array: NDArray[np.float64]) -> NDArray[np.float64]:
        for axis in (0, 1):
            array = sliding_window_view(array, side, axis).mean(axis=-1)
        return array

    mean_x, mean_y, unbiased = local_mean(x), local_mean(y), side**2 / max(side**2 - 1, 1)
    product, squares = mean_x * mean_y, mean_x**2 + mean_y**2
    covariance, variances = unbiased * (local_mean(x * y) - product), unbiased * (local_mean(x * x + y * y) - squares)
    c1, c2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2
    return float(np.mean((2 * product + c1) * (2 * covariance + c2) / ((squares + c1) * (variances + c2))))
