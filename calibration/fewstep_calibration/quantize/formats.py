"""The two 8-bit formats, and rounding weights to them. numpy casts small floats slowly, so tables do it."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from fewstep_export.graph import FLOAT32

Floats = NDArray[np.float32]

# A piece of a weight this large stays in a core's cache from one pass to the next.
_PIECE = 2**18
# fp8 has an exponent, so under the largest row's scale, one this many times smaller is still rounded nearly as well.
FP8_ROW_SPREAD = 2048


class Format(NamedTuple):
    dtype: np.dtype[Any]
    largest: float
    headroom: float  # how far past its calibrated peak an activation may go on other prompts before it is clipped

    def round(self, scaled: Floats) -> NDArray[Any]:
        """Round to the nearest value, ties to even, and saturate."""
        if self.dtype.kind == "i":
            return np.rint(np.clip(scaled, -self.largest, self.largest)).astype(self.dtype)
        halves = np.ascontiguousarray(scaled).view(np.uint32)
        # Of the low 16 bits, only whether any is set can change the result.
        return _rounding_table(self).take((halves >> 16) | (halves << 16 != 0))


INT8 = Format(np.dtype(np.int8), 127.0, 1.25)
FP8 = Format(np.dtype(ml_dtypes.float8_e4m3fn), 448.0, 2.0)
FORMATS = {"int8": INT8, "fp8": FP8}


class Rounded(NamedTuple):
    values: NDArray[Any]
    scales: NDArray[Any]  # one for each output channel


def widen(array: NDArray[Any]) -> Floats:
    if array.itemsize > 2 or array.dtype.kind == "i":
        return array.astype(np.float32, copy=False)
    return _widening_table(array.dtype).take(array.view(f"u{array.itemsize}"))


def scales_for(peaks: Any, format_: Format, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return scales of `dtype` under which these magnitudes fit the format. They round up, and are never zero."""
    exact = np.maximum(np.asarray(peaks, np.float32) / np.float32(format_.largest), np.float32(1e-20))
    scales = exact.astype(dtype)
    return np.where(scales.astype(np.float32) < exact, np.nextafter(scales, np.array(np.inf, dtype)), scales)


def round_rows(weight: Floats, format_: Format, scale_dtype: np.dtype[Any] = FLOAT32, peak: float = 0) -> Rounded:
    scales = scales_for(np.maximum(np.abs(weight).max(1), peak), format_, scale_dtype)
    return Rounded(format_.round(weight / scales.astype(np.float32)[:, None]), scales)


def round_weight(
    weight: NDArray[Any],
    format_: Format,
    scale_dtype: np.dtype[Any],
    *,
    rows: Floats | None = None,
    columns: Floats | None = None,
    means: tuple[Floats, Floats] | None = None,
) -> tuple[Rounded, Floats]:
    """Round `rows * weight * columns`, on every core.

    `means` holds the mean input of the exact layer and of the rounded one. The second result is then what the bias
    must gain for their mean outputs to be equal.
    """
    matrix = weight.reshape(len(weight), -1)
    values, scales = np.empty(matrix.shape, format_.dtype), np.empty(len(matrix), scale_dtype)
    drift, height = np.zeros(len(matrix), np.float32), max(1, _PIECE // matrix.shape[1])
    pieces, shared_peak = [slice(start, start + height) for start in range(0, len(matrix), height)], 0.0

    def read(piece: slice) -> tuple[Floats, Floats]:
        exact = widen(matrix[piece]) if rows is None else widen(matrix[piece]) * rows[piece, None]
        return exact, exact if columns is None else exact * np.repeat(columns, matrix.shape[1] // len(columns))

    def round_piece(piece: slice) -> None:
        exact, smoothed = read(piece)
        values[piece], scales[piece] = round_rows(smoothed, format_, scale_dtype, shared_peak)
        if means:
            rounded_mean = np.einsum("oi,i->o", widen(values[piece]), means[1]) * widen(scales[piece])
            drift[piece] = np.einsum("oi,i->o", exact, means[0]) - rounded_mean

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        # A matrix product can apply one scale itself, where one for each row takes another pass.
        if format_ == FP8 and weight.ndim == 2:
            peaks = np.concatenate(list(pool.map(lambda piece: np.abs(read(piece)[1]).max(1), pieces)))
            shared_peak = float(peaks.max()) if (peaks[peaks > 0] * FP8_ROW_SPREAD >= peaks.max()).all() else 0
        list(pool.map(round_piece, pieces))
    return Rounded(values.reshape(weight.shape), scales), drift


@functools.cache
def _widening_table(dtype: np.dtype[Any]) -> Floats:
    with np.errstate(invalid="ignore"):
        return np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype).astype(np.float32)


@functools.cache
def _rounding_table(format_: Format) -> NDArray[Any]:
    with np.errstate(invalid="ignore"):
        every = (np.arange(2**16, dtype=np.uint32) << 16).view(np.float32)
        return np.clip(every, -format_.largest, format_.largest).astype(format_.dtype)
