"""Rounds weight matrices to INT8.

Without VNNI, x86 kernels add the products of rows 2i and 2i+1 in 16 bits. With activations up to 255 that cannot
saturate while each pair's positive weights sum to at most 128, and its negative ones to at least -128.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cholesky

Floats = NDArray[np.float32]
Bound = Literal["pairs", "7-bit", "8-bit"]

PAIR_LIMIT = 128
_LIMITS: dict[Bound, int] = {"pairs": 127, "7-bit": 64, "8-bit": 127}
_BLOCK = 64
_LOUDEST_MEAN = 10
_TINY = np.float32(1e-30)
_SHRINKS = (1.0, 0.92, 0.84, 0.76)
DAMP = [0.01, 0.3, 0.5]


@dataclass(frozen=True)
class Feedback:
    """How the rounding error of each row of weights is passed on to the rows after it."""

    order: NDArray[np.intp]
    gains: Floats
    """[groups, row, earlier row], both in `order`."""
    residual: Floats
    """[groups, row]: the variance of each row's input that later rows cannot make up for."""


def plan_feedback(centred: Floats, steps: Floats, mean: Floats | None = None) -> Feedback:
    """Factors the covariance of a layer's inputs, [groups, position, row], whose quantization steps are `steps`.

    Given their mean, feedback cancels the mean error too.
    """
    groups, positions, rows = centred.shape
    covariance = centred.transpose(0, 2, 1) @ centred
    variance = np.einsum("gkk->gk", covariance) / np.square(steps)
    order = _loudest_pairs_first(variance.sum(0))
    backwards = order[::-1]
    if mean is not None:
        # A mean far above the deviation would leave the covariance to float32's rounding.
        limit = _LOUDEST_MEAN * np.sqrt(variance.mean(1, keepdims=True) / positions) * steps
        mean = mean / np.maximum((np.abs(mean) / (limit + _TINY)).max(1, keepdims=True), 1)
        covariance += positions * mean[:, :, None] * mean[:, None]
    covariance = covariance.take(backwards, 1).take(backwards, 2)
    # Few samples show correlations that are not there, and a quiet channel must not be trusted to stay quiet.
    damping = DAMP[0] + DAMP[1] * rows / positions
    floor = variance.mean(1, keepdims=True)
    loading = (damping * ((1 - DAMP[2]) * variance + DAMP[2] * floor) + positions * 1e-4) * np.square(steps)
    np.einsum("gkk->gk", covariance)[...] += loading[:, backwards] + _TINY
    # The matrix is symmetric, so its transpose gives LAPACK the column order that it factors in place.
    upper = cholesky(covariance.transpose(0, 2, 1), lower=True, overwrite_a=True, check_finite=False).transpose(0, 2, 1)
    diagonal = np.einsum("gkk->gk", upper).copy()
    upper /= diagonal[:, :, None]
    residual = np.empty((groups, rows), np.float32)
    residual[:, backwards] = np.square(diagonal) / positions
    return Feedback(order, upper[:, ::-1, ::-1], residual)


def _loudest_pairs_first(variance: Floats) -> NDArray[np.intp]:
    paired = len(variance) // 2 * 2
    pairs = np.argsort(-variance[:paired].reshape(-1, 2).sum(1), kind="stable")
    return np.concatenate([(pairs[:, None] * 2 + [0, 1]).reshape(-1), np.arange(paired, len(variance))])


def reach(matrices: Floats, bound: Bound) -> Floats:
    """For each weight or pair, the smallest step at which it is within the bound."""
    if bound != "pairs":
        return np.abs(matrices) * np.float32(1 / _LIMITS[bound])
    first, second = matrices[:, 0::2], matrices[:, 1::2]
    widest = np.abs(first)
    both = widest[:, : second.shape[1]]
    np.maximum(both, np.abs(second), out=both)
    np.maximum(both, np.abs(first[:, : second.shape[1]] + second), out=both)
    widest *= np.float32(1 / _LIMITS[bound])
    return widest


def choose_steps(matrices: Floats, bound: Bound, variance: Floats | None) -> Floats:
    """Each output's step, [groups, 1, outputs]. Given the inputs' variance, a few weights may be clipped."""
    reaches = reach(matrices, bound)
    full = reaches.max(1, keepdims=True)
    if variance is None:
        return full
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
    """Rounds weights that are already in units of their step."""
    rounded = np.clip(np.rint(ideal), -_LIMITS[bound], _LIMITS[bound])
    if bound == "pairs":
        second = rounded[:, 1::2]
        _fit_beside(second, rounded[:, 0::2][:, : second.shape[1]])
    return rounded.astype(np.int8)


def round_with_feedback(ideal: Floats, bound: Bound, feedback: Feedback, factors: Floats) -> NDArray[np.int8]:
    """Rounds row by row, so that each row makes up for the errors before it (the LDL form of GPTQ).

    `factors`, [groups, row], is what each row of the weight was multiplied by to give `ideal`.
    """
    errors, factors = ideal.take(feedback.order, 1), factors[:, feedback.order]
    integers = np.empty(ideal.shape, np.int8)
    limit = np.float32(_LIMITS[bound])
    for start in range(0, ideal.shape[1], _BLOCK):
        stop = min(start + _BLOCK, ideal.shape[1])
        gains = feedback.gains[:, start:stop, :stop] * factors[:, start:stop, None]
        gains /= factors[:, None, :stop]
        block = errors[:, start:stop] + gains[:, :, :start] @ errors[:, :start]
        for row in range(start, stop):
            at = row - start
            rounded = block[:, at : at + 1]
            rounded += gains[:, at : at + 1, start:row] @ errors[:, start:row]
            np.rint(rounded, out=rounded)
            np.minimum(rounded, limit, out=rounded)
            np.maximum(rounded, -limit, out=rounded)
            if bound == "pairs" and row % 2:
                _fit_beside(rounded, block[:, at - 1 : at])
            errors[:, row : row + 1] -= rounded
        integers[:, feedback.order[start:stop]] = block
    return integers


def _fit_beside(second: Floats, first: Floats) -> None:
    """Pulls the second weight of each pair in, in place, until the pair's sum is within the limit."""
    np.minimum(second, PAIR_LIMIT - first, out=second)
    np.maximum(second, -PAIR_LIMIT - first, out=second)
