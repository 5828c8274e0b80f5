"""Least squares on Gram matrices, one for each picture."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewstep_calibration.tune.bands import Floats

Matrix = NDArray[np.floating[Any]]

# Each is a relative noise that the terms are taken to carry. The least only covers fp32's rounding.
RIDGES = np.geomspace(1e-6, 1e-1, 11)
# The ridge is the largest that adds no more than this share to the squared error. Small weights cost nothing
# then, and they keep a plan from magnifying the rounding of another back end or precision.
TOLERANCE = 0.02
_ROUNDS = 6
_TINY = float(np.finfo(np.float32).tiny)


class Regression(NamedTuple):
    weights: Matrix  # a row for each anchor
    counts: Matrix  # how much each picture counted
    ridge: float


def grams(columns: Sequence[Floats], gains: Floats | float = 1.0) -> Matrix:
    """Return, for each picture, the products of its samples in the columns. `gains` scales each band."""
    scales = np.reshape(gains, (-1, 1)).astype(np.float64)
    rows = (np.array([column[at] for column in columns]) * scales for at in range(len(columns[0])))
    return np.stack([(flat := row.reshape(len(columns), -1)) @ flat.T for row in rows])


def with_ridge(gram: Matrix, ridge: float) -> Matrix:
    return gram + np.diag(ridge**2 * np.diag(gram) + _TINY)


def regress(each: Matrix, shares: Matrix) -> Regression:
    """Predict the last column from the others. A picture's weights are its `shares` of the anchors' weights.

    Pictures are reweighted for Geman and McClure's loss, which levels off for large errors. Plain least squares
    would spend the weights on the few pictures that have already turned into different ones.
    """

    def normal_equations(counts: Matrix) -> tuple[Matrix, Matrix]:
        counted = counts[:, None] * shares
        left = np.einsum("pa,pb,pij->aibj", counted, shares, each[:, :-1, :-1], optimize=True)
        right = (counted.T @ each[:, :-1, -1]).ravel()
        return left.reshape(len(right), -1), right

    def solve(left: Matrix, right: Matrix, ridge: float) -> tuple[Matrix, Matrix]:
        weights = np.linalg.solve(with_ridge(left, ridge), right).reshape(shares.shape[1], -1)
        residuals = np.pad(shares @ weights, ((0, 0), (0, 1)), constant_values=-1)
        return weights, np.maximum(np.einsum("pi,pij,pj->p", residuals, each, residuals), _TINY)

    counts: Matrix = np.ones(len(each))
    for _ in range(_ROUNDS):
        _, errors = solve(*normal_equations(counts), RIDGES[0])
        counts = 1 / (1 + errors / np.quantile(errors, 0.25)) ** 2
    equations = normal_equations(counts)
    solutions = [solve(*equations, ridge) for ridge in RIDGES]
    totals = np.array([counts @ errors for _, errors in solutions])
    chosen = np.flatnonzero(totals <= totals.min() * (1 + TOLERANCE))[-1]
    return Regression(solutions[chosen][0], counts, float(RIDGES[chosen]))
