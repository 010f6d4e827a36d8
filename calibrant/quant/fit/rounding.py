"""Rounds weight matrices to INT8.

Without VNNI, x86 kernels add the products of rows 2i and 2i+1 in 16 bits. With activations up to 255 that cannot
saturate while each pair's positive weights sum to at most 128, and its negative ones to at least -128.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cholesky

from calibrant.arrays import Floats

Bound = Literal["pairs", "7-bit", "8-bit"]

PAIR_LIMIT = 128
_LIMITS: dict[Bound, int] = {"pairs": 127, "7-bit": 64, "8-bit": 127}
_ROWS_AT_ONCE = 64
_LOUDEST_MEAN = 10
_TINY = np.float32(1e-30)
_SHRINKS = (1.0, 0.92, 0.84, 0.76)
_DAMPING, _DAMPING_PER_ROW = 0.01, 0.3


@dataclass(frozen=True)
class Gptq:
    """How the rounding error of each row of weights is passed on to the rows after it in its block."""

    order: NDArray[np.intp]
    """[block, row]"""
    gains: Floats
    """[groups x block, row, earlier row], both in `order`."""
    residual: Floats
    """[groups, row]: the variance of each row's input that later rows cannot make up for."""


def prepare_gptq(centred: Floats, scales: Floats, blocks: NDArray[np.intp], mean: Floats | None = None) -> Gptq:
    """Factors the covariance of a layer's inputs, [groups, position, row], whose quantization scales are `scales`.

    `blocks`, [block, row], lists the rows that exchange errors, with pairs side by side. Given the inputs' mean,
    feedback cancels the mean error too.
    """
    groups, positions, rows = centred.shape
    variance = np.einsum("gpk,gpk->gk", centred, centred) / np.square(scales)
    typical = variance.mean(1, keepdims=True)
    # Few samples show correlations that are not there, and a quiet channel must not be trusted to stay quiet.
    damping = _DAMPING + _DAMPING_PER_ROW * blocks.shape[1] / positions
    loading = (damping * (variance + typical) / 2 + positions * 1e-4) * np.square(scales) + _TINY
    if mean is not None:
        # A mean far above the deviation would leave the covariance to float32's rounding.
        limit = _LOUDEST_MEAN * np.sqrt(typical / positions) * scales
        mean = mean / np.maximum((np.abs(mean) / (limit + _TINY)).max(1, keepdims=True), 1)
    order = np.stack([block[_loudest_pairs_first(variance.sum(0)[block])] for block in blocks])
    gains = np.empty((groups, *order.shape, order.shape[1]), np.float32)
    residual = np.empty((groups, rows), np.float32)
    for number, backwards in enumerate(order[:, ::-1]):
        inputs, upper = centred.take(backwards, 2), gains[:, number]
        np.matmul(inputs.transpose(0, 2, 1), inputs, out=upper)
        if mean is not None:
            upper += positions * mean[:, backwards, None] * mean[:, None, backwards]
        diagonal = np.einsum("gkk->gk", upper)
        diagonal += loading[:, backwards]
        for matrix in upper:
            # The matrix is symmetric, so its transpose gives LAPACK the column order that it factors in place.
            cholesky(matrix.T, lower=True, overwrite_a=True, check_finite=False)
        residual[:, backwards] = np.square(diagonal) / positions
        upper /= diagonal.copy()[:, :, None]
    return Gptq(order, gains.reshape(-1, *gains.shape[2:])[:, ::-1, ::-1], residual)


def _loudest_pairs_first(variance: Floats) -> NDArray[np.intp]:
    paired = len(variance) // 2 * 2
    pairs = np.argsort(-variance[:paired].reshape(-1, 2).sum(1), kind="stable")
    return np.concatenate([(pairs[:, None] * 2 + [0, 1]).reshape(-1), np.arange(paired, len(variance))])


def reach(matrices: Floats, bound: Bound) -> Floats:
    """For each weight or pair, the smallest scale at which it is within the bound."""
    if bound != "pairs":
        return np.abs(matrices) * np.float32(1 / _LIMITS[bound])
    first, second = matrices[:, 0::2], matrices[:, 1::2]
    widest = np.abs(first)
    both = widest[:, : second.shape[1]]
    np.maximum(both, np.abs(second), out=both)
    np.maximum(both, np.abs(first[:, : second.shape[1]] + second), out=both)
    widest *= np.float32(1 / _LIMITS[bound])
    return widest


def choose_scales(matrices: Floats, bound: Bound, variance: Floats | None) -> Floats:
    """Each output's scale, [groups, 1, outputs]. Given the inputs' variance, a few weights may be clipped."""
    reaches = reach(matrices, bound)
    full = reaches.max(1, keepdims=True)
    if variance is None:
        return np.asarray(full)
    loudness = np.add.reduceat(variance, np.arange(0, variance.shape[1], 2), 1) / 2 if bound == "pairs" else variance
    group, row, column = np.nonzero(reaches > full * np.float32(_SHRINKS[-1]))
    outputs = full.shape[2]
    errors = []
    for shrink in _SHRINKS:
        excess = np.maximum(reaches[group, row, column] - shrink * full[group, 0, column], 0) * _LIMITS[bound]
        clipping = np.bincount(group * outputs + column, np.square(excess) * loudness[group, row], full.size)
        errors.append(np.square(shrink * full) / 12 * variance.sum(1)[:, None, None] + clipping.reshape(full.shape))
    return np.asarray(full * np.asarray(_SHRINKS, np.float32)[np.argmin(errors, 0)])


def round_nearest(ideal: Floats, bound: Bound) -> NDArray[np.int8]:
    """Rounds weights that are already in units of their scale."""
    rounded = np.clip(np.rint(ideal), -_LIMITS[bound], _LIMITS[bound])
    if bound == "pairs":
        second = rounded[:, 1::2]
        _fit_beside(second, rounded[:, 0::2][:, : second.shape[1]])
    return rounded.astype(np.int8)


def round_gptq(ideal: Floats, bound: Bound, gptq: Gptq, factors: Floats) -> NDArray[np.int8]:
    """For weights that are already in units of their scale."""
    limit = np.float32(_LIMITS[bound])

    def snap(rows: Floats, row: int) -> None:
        rounded = rows[:, row]
        np.rint(rounded, out=rounded)
        np.minimum(rounded, limit, out=rounded)
        np.maximum(rounded, -limit, out=rounded)
        if bound == "pairs" and row % 2:
            _fit_beside(rounded, rows[:, row - 1])

    return feed_back(ideal, gptq, factors, snap).astype(np.int8)


def feed_back(ideal: Floats, gptq: Gptq, factors: Floats, snap: Callable[[Floats, int], None]) -> Floats:
    """Rounds row by row, so that each row makes up for the errors before it (the LDL form of GPTQ).

    `factors`, [groups, row], is what each row of the weight was multiplied by to give `ideal`. `snap` rounds one row
    of [groups x block, row in `gptq.order`, output], in place.
    """
    size = gptq.order.shape[1]
    errors = ideal.take(gptq.order, 1).reshape(-1, size, ideal.shape[2])
    factors = factors[:, gptq.order].reshape(-1, size)
    rows = errors.copy()
    for start in range(0, size, _ROWS_AT_ONCE):
        stop = min(start + _ROWS_AT_ONCE, size)
        gains = gptq.gains[:, start:stop, :stop] * factors[:, start:stop, None]
        gains /= factors[:, None, :stop]
        rows[:, start:stop] += gains[:, :, :start] @ errors[:, :start]
        for row in range(start, stop):
            at = row - start
            rows[:, row : row + 1] += gains[:, at : at + 1, start:row] @ errors[:, start:row]
            snap(rows, row)
            errors[:, row] -= rows[:, row]
    rounded = errors.reshape(ideal.shape)
    rounded[:, gptq.order.reshape(-1)] = rows.reshape(ideal.shape)
    return rounded


def _fit_beside(second: Floats, first: Floats) -> None:
    """Pulls the second weight of each pair in, in place, until the pair's sum is within the limit."""
    np.minimum(second, PAIR_LIMIT - first, out=second)
    np.maximum(second, -PAIR_LIMIT - first, out=second)
