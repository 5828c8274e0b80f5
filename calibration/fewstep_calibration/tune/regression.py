"""Least squares on Gram matrices, one for each picture."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fewstep_calibration.tune.recording import Floats

Matrix = NDArray[np.float64]

# Each term is taken to carry this much relative noise, about that of an fp16 network. That keeps weights small.
NOISE = 1e-3
_ROUNDS = 4


def grams(columns: Sequence[Floats]) -> Matrix:
    """Return, for each picture, the mean products of its rows of the columns."""
    rows = (np.array([column[at] for column in columns], np.float64) for at in range(len(columns[0])))
    return np.stack([row @ row.T / row.shape[1] for row in rows])


def with_noise(gram: Matrix) -> Matrix:
    return gram + np.diag(NOISE**2 * np.diag(gram) + np.finfo(np.float32).tiny)


def regress(each: Matrix) -> tuple[Matrix, Matrix]:
    """Return the weights that predict the last column from the others, and how much each picture counted.

    Reweighting makes it the mean logarithm of the error that is least, as PSNR is. Plain least squares would spend
    the weights on the few pictures that have already turned into different ones.
    """
    shares = np.ones(len(each))
    for _ in range(_ROUNDS):
        gram = with_noise(np.tensordot(shares, each, 1))
        weights = np.linalg.solve(gram[:-1, :-1], gram[:-1, -1])
        residual = np.append(weights, -1)
        errors = np.maximum(each @ residual @ residual, np.finfo(np.float32).tiny)
        shares = 1 / (1 + errors / np.quantile(errors, 0.25))
    return np.asarray(weights, np.float64), shares
