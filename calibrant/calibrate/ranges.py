"""The classic ways to choose one range for a whole tensor."""

import numpy as np
from scipy.special import rel_entr

from calibrant.config.quantization import FitOptions
from calibrant.quantization.rounding import Floats

LEVELS = 256
BINS = 2048
CANDIDATES = 48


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
    reaches = max(-low, high) * np.geomspace(1, 1 / LEVELS, CANDIDATES)
    values = np.sort(values.astype(np.float64))
    return min(((max(low, -reach), min(high, reach)) for reach in reaches), key=lambda each: score(values, *each))


def _squared_error(ordered: Floats, low: float, high: float) -> float:
    first, last = np.searchsorted(ordered, [low, high])
    clipping = np.square(ordered[:first] - low).sum() + np.square(ordered[last:] - high).sum()
    return float(clipping + (last - first) * ((high - low) / (LEVELS - 1)) ** 2 / 12)


def _divergence(ordered: Floats, low: float, high: float) -> float:
    """How badly 256 even levels describe the clipped values, which are binned eight times finer."""
    below = np.searchsorted(ordered, np.linspace(low, high, BINS + 1))
    inside = np.diff(below).astype(np.float64)
    clipped = inside.copy()
    clipped[[0, -1]] += below[0], len(ordered) - below[-1]
    filled = (clipped > 0).reshape(LEVELS, -1)
    spread = filled * (inside.reshape(LEVELS, -1).sum(1) / np.maximum(filled.sum(1), 1))[:, None]
    return float(rel_entr(clipped / len(ordered), np.maximum(spread.reshape(-1), 0.1) / len(ordered)).sum())
