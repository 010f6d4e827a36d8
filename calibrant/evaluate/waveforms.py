"""Compares two waveforms by loudness in mel bands over time, which a shift in phase or timing leaves alike."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from calibrant.arrays import Array
from calibrant.evaluate import row_sums as d

WINDOW, HOP, BANDS = 1024, 256, 80
# The bin at which the mel scale bends: 700 Hz, at 22,050 samples a second.
BEND = 32
# Loudness grows as this power of energy. So hiss in a quiet band counts, as it does to the ear.
LOUDNESS_POWER = 0.3
# The other waveform's frames are this much closer together, to meet a shift of less than a hop.
FINER = 4
# Frames by which one waveform may run ahead of the other, beyond the difference of their lengths.
SLACK = 4


def waveform_sums(expected: Array, actual: Array) -> d.Sums:
    """A difference in length counts as the same share of error in amplitude would."""
    want, got = _loudness(expected, HOP), _loudness(actual, HOP // FINER)
    path = _matches(want, got)
    sums = d.value_sums(want, got[path], None, 1)
    unmatched = np.concatenate([got[: path[0]], got[path[-1] + FINER :]])
    sums[0, d.NOISE] += np.nansum(np.square(unmatched)) / FINER
    sums[0, d.NOISE] += sums[0, d.SIGNAL] * ((actual.size - expected.size) / max(expected.size, 1)) ** 2
    sums[0, d.NOT_FINITE] = np.isfinite(expected).all() and not np.isfinite(actual).all()
    return sums


def _loudness(samples: Array, hop: int) -> Array:
    """As [frames, bands]."""
    finite = np.nan_to_num(samples.ravel().astype(np.float64), posinf=0, neginf=0)
    frames = sliding_window_view(np.pad(finite, WINDOW // 2), WINDOW)[::hop]
    loudness: Array = (np.square(np.abs(np.fft.rfft(frames * np.hanning(WINDOW)))) @ _bands()) ** LOUDNESS_POWER
    return loudness


@cache
def _bands() -> Array:
    bins = np.arange(WINDOW // 2 + 1)
    edges = np.geomspace(BEND, BEND + len(bins) + 1, BANDS + 2) - BEND - 1
    return np.stack([np.interp(bins, corners, [0, 1, 0]) for corners in sliding_window_view(edges, 3)], 1)


def _matches(want: Array, got: Array) -> list[int]:
    """Dynamic time warping: a frame of `got` for each of `want`, at up to twice its pace."""
    reach, longest = abs(FINER * len(want) - len(got)) + FINER * SLACK, 2 * FINER
    # Of equally good ways, as through silence, the one at the same pace.
    strides = np.array(sorted(range(longest + 1), key=lambda stride: abs(stride - FINER)))
    totals, steps = np.zeros(longest + len(got)), []
    totals[:longest] = np.inf
    for at, frame in enumerate(want):
        near = np.arange(max(0, FINER * at - reach), min(len(got), FINER * at + reach + 1))
        ways = totals[longest + near[:, None] - strides]
        steps.append((near[0], strides[ways.argmin(1)]))
        totals[:] = np.inf
        totals[longest + near] = ways.min(1) + np.square(got[near] - frame).sum(1)
    path = [int(totals.argmin()) - longest]
    for first, taken in steps[:0:-1]:
        path.append(path[-1] - int(taken[path[-1] - first]))
    return path[::-1]
