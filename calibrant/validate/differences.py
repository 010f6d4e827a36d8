"""How one row's share of an output differs from FP32's. Sums only, so that rows can be pooled."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from calibrant.validate.layout import as_table

# The columns of a row's sums. Class scores count positions, and other kinds count elements.
COUNT, SIGNAL, NOISE, POWER, DIVERGENCE, AGREEING, NOT_FINITE = range(7)
COLUMNS = 7
# Pieces of this many elements stay in the CPU's cache through all the passes over them.
PIECE = 1 << 16
PROBABILITY_FLOOR = 1e-12
# A class this far below the best has no probability; models mask classes with anything from here to -inf.
LOGIT_FLOOR = -1e3

Sums = NDArray[np.float64]


def exact_sums(expected: NDArray[Any], actual: NDArray[Any]) -> Sums:
    sums = np.zeros((1, COLUMNS))
    same = expected == actual
    if actual.dtype.kind == "f":
        same |= np.isnan(expected) & np.isnan(actual)
        sums[0, NOT_FINITE] = np.count_nonzero(_newly_not_finite(expected, actual))
    sums[0, [COUNT, AGREEING]] = expected.size, np.count_nonzero(same)
    return sums


def value_sums(expected: NDArray[Any], actual: NDArray[Any], numbers: NDArray[Any] | None, parts: int) -> Sums:
    """One line of sums for each part. Double precision, as outputs of any magnitude get squared."""
    sums = np.zeros((parts, COLUMNS))
    expected, actual = expected.ravel(), actual.ravel()
    numbers = None if numbers is None else numbers.ravel()
    for start in range(0, expected.size, PIECE):
        piece = slice(start, start + PIECE)
        want, got = expected[piece].astype(np.float64), actual[piece].astype(np.float64)
        terms: dict[int, NDArray[Any]] = {}
        if not np.isfinite(want.sum() + got.sum()):
            terms[NOT_FINITE] = _newly_not_finite(want, got)
            unusable = ~(np.isfinite(want) & np.isfinite(got))
            want[unusable] = got[unusable] = 0
        terms |= {SIGNAL: np.square(want), NOISE: np.square(got - want), POWER: np.square(got)}
        part = None if numbers is None else numbers[piece].astype(np.intp)
        sums[:, COUNT] += want.size if part is None else np.bincount(part, minlength=parts)
        for column, term in terms.items():
            sums[:, column] += term.sum() if part is None else np.bincount(part, term, parts)
    return sums


def score_sums(expected: NDArray[Any], actual: NDArray[Any], *, probabilities: bool) -> Sums:
    """Powers are those of the logits less their mean, which a softmax ignores."""
    sums = np.zeros((1, COLUMNS))
    expected, actual = as_table(expected), as_table(actual)
    step = max(1, PIECE // expected.shape[1])
    for start in range(0, len(expected), step):
        want, got = (side[start : start + step].astype(np.float32, copy=False) for side in (expected, actual))
        if not np.isfinite(want.sum() + got.sum()):
            sums[0, NOT_FINITE] += np.count_nonzero(_newly_not_finite(want, got, lost_infinities=False))
            want, got = (np.nan_to_num(np.where(np.isnan(want), 0, side)) for side in (want, got))
        if probabilities:
            # Scores that no longer sum to 1 are wrong in a way that their logits do not show.
            mass = np.maximum(got.sum(1), PROBABILITY_FLOOR) / np.maximum(want.sum(1), PROBABILITY_FLOOR)
            sums[0, DIVERGENCE] += np.sum(mass - 1 - np.log(mass))
            want, got = (np.log(np.maximum(side, PROBABILITY_FLOOR)) for side in (want, got))
        sums[0] += _logit_sums(want, got)
    return sums


def _logit_sums(want: NDArray[np.float32], got: NDArray[np.float32]) -> Sums:
    (want, wanted_class), (got, got_class) = _below_best(want), _below_best(got)
    error = got - want
    weights = np.exp(want)
    total = weights.sum(1)
    divergence = np.log(np.exp(got).sum(1) / total) - np.einsum("ij,ij->i", weights, error) / total
    sums = np.zeros(COLUMNS)
    sums[[COUNT, AGREEING]] = len(want), np.count_nonzero(wanted_class == got_class)
    sums[[SIGNAL, NOISE, POWER]] = _centred_power(want), _centred_power(error), _centred_power(got)
    sums[DIVERGENCE] = np.maximum(divergence, 0).sum()
    return sums


def _below_best(logits: NDArray[np.float32]) -> tuple[NDArray[np.float32], NDArray[np.intp]]:
    best = logits.argmax(1)
    shifted = logits - np.take_along_axis(logits, best[:, None], 1)
    return np.maximum(shifted, LOGIT_FLOOR, out=shifted), best


def _centred_power(table: NDArray[np.float32]) -> float:
    centred = table - table.mean(1, keepdims=True)
    return float(np.einsum("ij,ij->", centred, centred))


def _newly_not_finite(want: NDArray[Any], got: NDArray[Any], *, lost_infinities: bool = True) -> NDArray[np.bool_]:
    suspect = ~np.isfinite(got) | np.isinf(want) if lost_infinities else ~np.isfinite(got)
    changed: NDArray[np.bool_] = suspect & (want != got) & ~np.isnan(want)
    return changed
