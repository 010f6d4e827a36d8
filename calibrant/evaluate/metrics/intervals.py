"""Paired intervals for the difference between two models' scores on the same rows."""

import math
from collections.abc import Callable
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

Interval = tuple[float, float]


def hit_interval(base: NDArray[np.bool_], other: NDArray[np.bool_], confidence: float) -> Interval:
    """For a share of hits, base less other: Bonett and Price's interval.

    It counts one more row for each way of disagreeing, so that a few rows which all agree prove little.
    """
    rows = len(base) + 2
    lost, gained = ((np.count_nonzero(hits) + 1) / rows for hits in (base & ~other, other & ~base))
    deviation = math.sqrt((lost + gained - (lost - gained) ** 2) / rows)
    reach = NormalDist().inv_cdf((1 + confidence) / 2) * deviation
    return max(lost - gained - reach, -1), min(lost - gained + reach, 1)


def bootstrap_interval(
    difference: Callable[[NDArray[np.int64]], float], rows: int, confidence: float, resamples: int
) -> Interval:
    """Percentiles of `difference` over rows drawn with replacement, the same draws every time."""
    random = np.random.default_rng(0)
    draws = np.array([difference(random.integers(rows, size=rows)) for _ in range(resamples)])
    # A draw can leave a metric undefined, as when it holds one class only.
    draws = draws[np.isfinite(draws)]
    if not draws.size:
        return -math.inf, math.inf
    low, high = np.quantile(draws, [(1 - confidence) / 2, (1 + confidence) / 2])
    return float(low), float(high)


def unseen_share(trials: float, confidence: float) -> float:
    """How common an error may be that did not show once in so many trials. Resampling cannot see it."""
    return -math.log(1 - confidence) / max(trials, 1)
