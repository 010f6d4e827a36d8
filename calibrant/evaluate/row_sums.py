"""How one row's share of an output differs from FP32's. Sums only, so that rows can be pooled."""

import numpy as np
from numpy.typing import NDArray

from calibrant.arrays import Array
from calibrant.evaluate.outputs import as_table

# The columns of a row's sums. Class scores count positions, and other kinds count elements.
COUNT, SIGNAL, NOISE, POWER, DIVERGENCE, SHARPNESS, AGREEING, NOT_FINITE, SIGMOID_DIVERGENCE = range(9)
COLUMNS = 9
# Pieces of this many elements stay in the CPU's cache through all the passes over them.
PIECE = 1 << 16
PROBABILITY_FLOOR = 1e-12
# A class this far below the best has no probability; models mask classes with anything from here to -inf.
LOGIT_FLOOR = -1e3

Sums = NDArray[np.float64]


def exact_sums(expected: Array, actual: Array) -> Sums:
    sums = np.zeros((1, COLUMNS))
    same = expected == actual
    if actual.dtype.kind == "f":
        same |= np.isnan(expected) & np.isnan(actual)
        sums[0, NOT_FINITE] = np.count_nonzero(_newly_not_finite(expected, actual))
    sums[0, [COUNT, AGREEING, SHARPNESS]] = expected.size, np.count_nonzero(same), np.count_nonzero(expected)
    return sums


def value_sums(expected: Array, actual: Array, numbers: Array | None, parts: int) -> Sums:
    """One line of sums for each part. Double precision, as outputs of any magnitude get squared."""
    sums = np.zeros((parts, COLUMNS))
    expected, actual = expected.ravel(), actual.ravel()
    numbers = None if numbers is None else numbers.ravel()
    for start in range(0, expected.size, PIECE):
        piece = slice(start, start + PIECE)
        want, got = expected[piece].astype(np.float64), actual[piece].astype(np.float64)
        terms: dict[int, Array] = {}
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


def score_sums(expected: Array, actual: Array, *, probabilities: bool) -> Sums:
    """Powers are those of the logits less their mean, which a softmax ignores."""
    sums = np.zeros((1, COLUMNS))
    if not expected.size:
        return sums
    want, got = (as_table(side).astype(np.float32, copy=False) for side in (expected, actual))
    if not probabilities:
        found = _logit_sums(want, got)
        # Looking first would take two more passes over what may be a whole vocabulary for each token.
        if np.isfinite(found).all() and got.min() > -np.inf:
            return found[None]
    sums[0, NOT_FINITE] = np.count_nonzero(_newly_not_finite(want, got, lost_infinities=False))
    want, got = (np.nan_to_num(np.where(np.isnan(want), 0, side), copy=False) for side in (want, got))
    if probabilities:
        # Scores that no longer sum to 1 are wrong in a way that their logits do not show.
        mass = np.maximum(got.sum(1), PROBABILITY_FLOOR) / np.maximum(want.sum(1), PROBABILITY_FLOOR)
        sums[0, DIVERGENCE] = np.sum(mass - 1 - np.log(mass))
        want, got = (np.log(np.maximum(side, PROBABILITY_FLOOR)) for side in (want, got))
    return sums + _logit_sums(want, got)


def sigmoid_sums(expected: Array, actual: Array) -> Sums:
    """Each class is a question of its own. A position's divergence is per label that FP32 gives, and at least one."""
    sums = np.zeros((1, COLUMNS))
    if not expected.size:
        return sums
    tables = as_table(expected), as_table(actual)
    sums[0, NOT_FINITE] = np.count_nonzero(_newly_not_finite(*tables, lost_infinities=False))
    step = max(1, PIECE // expected.shape[-1])
    for start in range(0, len(tables[0]), step):
        want, got = (table[start : start + step].astype(np.float32) for table in tables)
        want, got = (
            np.nan_to_num(np.where(np.isnan(want), 0, side)).clip(LOGIT_FLOOR, -LOGIT_FLOOR) for side in (want, got)
        )
        soft = _softplus(want)
        chance = np.exp(want - soft)
        labels = np.maximum(chance.sum(1), 1)
        for column, other in ((DIVERGENCE, got), (SHARPNESS, np.zeros(1, np.float32))):
            divergence = _softplus(other) - soft - chance * (other - want)
            sums[0, column] += (np.maximum(divergence.sum(1), 0) / labels).sum()
        sums[0, [SIGNAL, POWER, NOISE]] += [np.square(side).sum() for side in (want, got, got - want)]
        sums[0, [COUNT, AGREEING]] += np.array([len(want), ((want > 0) == (got > 0)).all(1).sum()])
    return sums


def _softplus(logits: Array) -> Array:
    """Several times as fast as `np.logaddexp`."""
    soft: Array = np.maximum(logits, 0) + np.log1p(np.exp(-np.abs(logits)))
    return soft


def _logit_sums(want: NDArray[np.float32], got: NDArray[np.float32]) -> Sums:
    positions, classes = want.shape
    step = max(1, PIECE // classes)
    ones = np.ones(classes, np.float32)
    # FP32's logits, the other model's, their difference, and the exponential of either.
    work = np.empty((4, min(step, positions), classes), np.float32)
    best = np.empty((2, positions), np.intp)
    totals, squares, weighted = np.empty((3, 3, positions), np.float32)
    masses = np.empty((2, positions), np.float32)
    for start in range(0, positions, step):
        at = slice(start, start + step)
        piece = work[:, : len(want[at])]
        best[:, at] = _below_best(want[at], piece[0]), _below_best(got[at], piece[1])
        np.subtract(piece[1], piece[0], out=piece[2])
        totals[:, at], squares[:, at] = np.vecdot(piece[:3], ones), np.vecdot(piece[:3], piece[:3])
        for side in (1, 0):
            masses[side, at] = np.vecdot(np.exp(piece[side], out=piece[3]), ones)
        weighted[::2, at] = np.vecdot(piece[:3:2], piece[3])
    log_mass, (mean_logit, _, mean_error) = np.log(masses, dtype=np.float64), weighted / masses[0]
    sums = np.zeros(COLUMNS)
    sums[[COUNT, AGREEING]] = positions, np.count_nonzero(best[0] == best[1])
    sums[[SIGNAL, POWER, NOISE]] = np.maximum(squares - np.square(totals, dtype=np.float64) / classes, 0).sum(1)
    sums[DIVERGENCE] = np.maximum(log_mass[1] - log_mass[0] - mean_error, 0).sum()
    sums[SHARPNESS] = np.maximum(np.log(classes) + mean_logit - log_mass[0], 0).sum()
    return sums


def _below_best(logits: NDArray[np.float32], out: NDArray[np.float32]) -> NDArray[np.intp]:
    """Writes each position's logits less their highest, and gives the class that has it."""
    best: NDArray[np.intp] = logits.argmax(1)
    np.subtract(logits, logits[np.arange(len(best)), best, None], out=out)
    if out.min() < LOGIT_FLOOR:
        np.maximum(out, LOGIT_FLOOR, out=out)
    return best


def _newly_not_finite(want: Array, got: Array, *, lost_infinities: bool = True) -> NDArray[np.bool_]:
    suspect = ~np.isfinite(got) | np.isinf(want) if lost_infinities else ~np.isfinite(got)
    changed: NDArray[np.bool_] = suspect & (want != got) & ~np.isnan(want)
    return changed
