"""The classic ways to choose one range for a whole tensor."""

import numpy as np
from scipy.special import rel_entr

from calibrant.arrays import Floats
from calibrant.config.quantization import FitOptions

LEVELS = 256
BINS = 2048
CANDIDATES = 48
# Smooth values diverge about equally under many ranges. Of those, the narrowest is best.
WIDTH_COST = 0.002


def classic_range(values: Floats, low: float, high: float, options: FitOptions) -> tuple[float, float]:
    """From a sample of the values and their exact extremes. Every range holds 0."""
    low, high = min(low, 0), max(high, 0)
    if options.ranges == "minmax" or low == high:
        return low, high
    if options.ranges == "percentile":
        first, last = np.percentile(values, [100 - options.percentile, options.percentile])
        return min(float(first), 0), max(float(last), 0)
    # Zeros are held exactly by any range, and their spike would hide the rest.
    values = np.append(values[values != 0], [low, high])
    score = _squared_error if options.ranges == "mse" else _divergence
    # Each side is clipped at the same distance from 0, but never widened.
    reaches = np.geomspace(max(-low, high), np.median(np.abs(values)), CANDIDATES)
    values = np.sort(values.astype(np.float64))
    return min(((max(low, -reach), min(high, reach)) for reach in reaches), key=lambda each: score(values, *each))


def _squared_error(ordered: Floats, low: float, high: float) -> float:
    first, last = np.searchsorted(ordered, [low, high])
    clipping = np.square(ordered[:first] - low).sum() + np.square(ordered[last:] - high).sum()
    return float(clipping + (last - first) * ((high - low) / (LEVELS - 1)) ** 2 / 12)


def _divergence(ordered: Floats, low: float, high: float) -> float:
    """How badly 256 even levels describe the clipped values, which are binned eight times finer."""
    below = np.searchsorted(ordered, np.linspace(low, high, BINS + 1))
    below[-1] = np.searchsorted(ordered, high, "right")
    bins = np.diff(below).reshape(LEVELS, -1)
    levels = bins.sum(1)
    # Chance alone makes the bins of a level uneven. Left in, that would favour wide ranges, which fill fewer bins.
    chance = (np.count_nonzero(bins) - np.count_nonzero(levels)) / 2
    rounding = (rel_entr(bins, bins.mean(1, keepdims=True)).sum() - chance) / max(levels.sum(), 1)
    ends, beyond = levels[[0, -1]], (below[0], len(ordered) - below[-1])
    clipping = rel_entr(ends + beyond, np.maximum(ends, 0.1)).sum() / len(ordered)
    return float(rounding + clipping + WIDTH_COST * np.log(high - low))
