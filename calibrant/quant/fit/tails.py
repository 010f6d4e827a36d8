"""A variable's statistics, reduced to what choosing its range needs."""

from dataclasses import dataclass

import numpy as np

from calibrant.arrays import Floats
from calibrant.quant.calibrate.sampling import SampledValues, fold_of
from calibrant.quant.calibrate.statistics import Range
from calibrant.quant.spec.plan import Variable

BLOCKS = 32
TAIL = 8
# A few tokens are enormous, and the next norm scales them and their errors down. They count as this many typical ones.
LOUDEST_TOKEN = 4.0


@dataclass(frozen=True)
class TailProfile:
    """Values on the low side are negated, so that both sides read alike. The last axis is the channel."""

    extremes: Floats
    """[view, side, channel]. The views are each half of the rows, then all of them."""
    tails: Floats
    """[half, side, rank, channel]: the farthest values."""
    chances: Floats
    """[half, 1, rank, channel]: the share of positions that each of those stands for."""
    variance: Floats
    """[view, channel]"""
    nonzero: Floats
    """The share of values that are not exactly 0, which is always held without error."""


def profile_of(sample: SampledValues, seen: Range, variable: Variable) -> TailProfile:
    halves = fold_of(sample.keys)
    # With rows in one half alone, that half stands for both.
    present = [half if (halves == half).any() else 1 - half for half in (0, 1)]
    extremes = np.stack([-seen.low, seen.high], 1)
    extremes = np.concatenate([extremes[present], extremes.max(0, keepdims=True)])
    tails = np.empty((2, 2, TAIL + 1, sample.values.shape[1]), np.float32)
    chances = np.empty((2, 1, *tails.shape[2:]), np.float32)
    variance, nonzero = np.empty((2, 3, sample.values.shape[1]), np.float32)
    for view, half in enumerate(present):
        values = sample.values[halves == half]
        thinned = values[:: len(values) // 1024 | 1]
        weights = (token_weights(thinned) if variable.axis == -1 else np.ones(len(thinned), np.float32)) / len(thinned)
        variance[view] = weights @ np.square(thinned - weights @ thinned)
        nonzero[view] = ((thinned != 0).sum(0, np.int32) + 1) / (len(thinned) + 1)
        tails[view, :, :TAIL], chances[view, :, :TAIL] = _farthest(values), 1 / len(values)
        tails[view, :, TAIL], chances[view, :, TAIL] = extremes[view], 1 / seen.count[half]
    if (matters := variable.matters) is not None:
        bounds = np.array([[-matters.low], [matters.high]], np.float32)
        extremes, tails = (np.clip(each, -at[::-1], at) for each, at in ((extremes, bounds), (tails, bounds[:, None])))
    variance[2] = variance[:2].mean(0)
    return TailProfile(extremes, tails, chances, variance, nonzero[:2].mean(0))


def token_weights(values: Floats) -> Floats:
    """How much each position of [position, channel] counts. The mean is 1."""
    centre = np.median(values[:: len(values) // 32 | 1], 0)
    powers = np.einsum("pc,pc->p", values, values) - 2 * (values @ centre) + centre @ centre
    limit = LOUDEST_TOKEN * np.median(powers)
    weights = limit / np.maximum(powers, limit) if limit > 0 else np.ones_like(powers)
    return np.asarray(weights / weights.mean())


def joined(profiles: list[TailProfile]) -> TailProfile:
    """Several variables as one with all their channels."""
    return TailProfile(
        *(np.concatenate(parts, -1) for parts in zip(*(vars(each).values() for each in profiles), strict=True))
    )


def _farthest(values: Floats) -> Floats:
    """[side, rank, channel]. Far values are rare, so the extremes of blocks hold nearly all of them, with no sort."""
    if len(values) < BLOCKS:
        values = np.resize(values, (BLOCKS, values.shape[1]))
    blocks = values[: len(values) // BLOCKS * BLOCKS].reshape(-1, BLOCKS, values.shape[1])
    return np.sort(np.stack([-blocks.min(0), blocks.max(0)]), 1)[:, -TAIL:]
