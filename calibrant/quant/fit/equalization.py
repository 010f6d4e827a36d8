"""Chooses a scale group's channel factors, shifts and ranges, from statistics alone.

A channel with its own scale wastes none of the 8 bits, but its factor moves into the weights, which then round
worse, and a tight range clips inputs that calibration did not see. So each channel gets the scale that it needs or a
floor, whichever is larger. Floors and ranges are taken from one half of the rows and scored on the other.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from calibrant.arrays import Floats, Indices
from calibrant.quant.fit.rounding import Bound, reach
from calibrant.quant.fit.tails import TailProfile
from calibrant.quant.spec.encoding import TOP

STRETCHES = np.array([0.3, 0.42, 0.55, 0.67, 0.78, 0.89, 1, 1.15, 1.35, 1.6], np.float32)
FLOOR_QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.9, 0.97, 0.995)
LOW_SHARES = np.array([1, 2, 4, 8, 12, 16, 20, 24, 28], np.float32) / 32
# Clipping hits the rare large values that a network acts on, and error feedback hides part of the weights' noise.
CLIPPING_WEIGHT = 1.5
# Pooling thins out a clipped pixel's error, where attention may single out a clipped token.
PIXEL_CLIPPING_WEIGHT = 1.0
WEIGHT_NOISE_WEIGHT = 0.7
OWN_CLIPPING = np.float32(0.2)
_TINY = np.float32(1e-20)


@dataclass(frozen=True)
class Reader:
    """A layer that multiplies by a scale group's channels, reduced to a few of its outputs."""

    matrices: Floats
    """[groups, row, output], scaled so that their noise is a share of the layer's output variance."""
    slots: Indices
    variance: Floats
    """Both [groups, row]."""
    bound: Bound

    def noise(self, factors: Floats) -> float:
        rows = factors[self.slots]
        scales = reach(self.matrices * rows[:, :, None], self.bound).max(1)
        return float(np.square(scales).sum(1) @ (self.variance / np.square(rows)).sum(1)) / 12


@dataclass(frozen=True)
class Member:
    """The variables of one scale."""

    profile: TailProfile
    slots: Indices


@dataclass(frozen=True)
class Solution:
    error: float
    factors: Floats
    shifts: Floats
    spans: list[Floats]
    """For each member, how far its range reaches below and above 0, after shifts and factors."""


class Equalizer:
    def __init__(
        self,
        members: list[Member],
        readers: list[Reader],
        importance: Floats,
        *,
        symmetric: bool,
        shifted: bool,
        of_pixels: bool = False,
    ) -> None:
        """`importance` is what a unit of noise in each slot costs. Only a group of one variable can be shifted."""
        self._readers, self._importance, self._symmetric = readers, importance, symmetric
        self._shifts = np.zeros(len(importance), np.float32)
        self._slots = [member.slots for member in members]
        self._extremes, self._tails, self._costs, self._rounding = [], [], [], []
        self._variance = np.zeros((3, len(importance)), np.float32)
        clipping_weight = PIXEL_CLIPPING_WEIGHT if of_pixels else CLIPPING_WEIGHT
        for member in members:
            profile, cost = member.profile, importance[member.slots]
            # Each half's ranges meet the other half's tails. Its own farthest sample counts a little too: where the
            # halves are quite unlike, nothing else keeps the wider one from being cut down.
            tails = np.concatenate([profile.tails[::-1], profile.tails[:, :, -2:-1]], 2)
            chances = np.concatenate([profile.chances[::-1], profile.chances[:, :, -2:-1] * OWN_CLIPPING], 2)
            extremes, nonzero = profile.extremes, profile.nonzero
            if shifted:
                offsets = (extremes - extremes[:, ::-1]) / 2
                extremes, tails, nonzero = extremes - offsets, tails - offsets[:2, :, None], np.ones_like(nonzero)
                self._shifts = offsets[2, 1]
            self._extremes.append(np.maximum(extremes, 0))
            self._tails.append(tails)
            self._costs.append(chances * cost * np.float32(clipping_weight / 2))
            self._rounding.append(cost * nonzero / np.float32(12 * TOP**2))
            np.maximum.at(self._variance.T, member.slots, profile.variance.T)

    def flat(self) -> Solution:
        return self._solve(np.ones((3, len(self._importance)), np.float32))

    def equalized(self) -> Solution:
        needs = self._needs()
        if not needs[2].any():
            return self.flat()
        return min(map(self._solve, self._candidates(needs)), key=lambda solution: solution.error)

    def _needs(self) -> Floats:
        """[view, slot]: the smallest factors under which nothing seen is clipped."""
        needs = np.zeros((3, len(self._importance)), np.float32)
        shares = np.full(1, 0.5, np.float32) if self._symmetric else LOW_SHARES
        for extremes, slots in zip(self._extremes, self._slots, strict=True):
            options = np.maximum(extremes[:, None, 0] / shares[:, None], extremes[:, None, 1] / (1 - shares[:, None]))
            errors = np.square(options[2]) @ self._importance[slots]
            need = options[:, errors.argmin()] / (np.sqrt(errors.min() / self._importance[slots].sum()) + _TINY)
            for view in range(3):
                np.maximum.at(needs[view], slots, need[view])
        return needs

    def _candidates(self, needs: Floats) -> Iterator[Floats]:
        gain, deviation = np.sqrt(self._importance), np.sqrt(self._variance)
        deviation += deviation.mean() * 0.05 + _TINY
        alive = needs[2] > needs[2].max() * 1e-6
        # Floors that give each channel the same scale, the same noise, or the least noise in the weights.
        for shape in (np.ones_like(gain), 1 / gain, np.sqrt(deviation / gain)):
            shape = np.broadcast_to(shape, needs.shape)
            for level in np.quantile(needs[2, alive] / shape[2, alive], FLOOR_QUANTILES).astype(np.float32):
                yield np.maximum(needs, np.minimum(level * shape, needs[2].max()))

    def _solve(self, factors: Floats) -> Solution:
        error = WEIGHT_NOISE_WEIGHT * sum(reader.noise(factors[2]) for reader in self._readers)
        spans = []
        for member, slots in enumerate(self._slots):
            member_error, span = self._best_span(member, factors[:, slots])
            error += member_error
            spans.append(span)
        return Solution(error, factors[2], self._shifts, spans)

    def _best_span(self, member: int, factors: Floats) -> tuple[float, Floats]:
        """Stretches or shrinks each side of the range seen, to the least error of rounding and clipping."""
        spans = (self._extremes[member] / factors[:, None]).max(2)
        if self._symmetric:
            spans[:] = spans.max(1, keepdims=True)
        limits = spans[:2, :, None, None] * factors[:2, None, None]
        clipping = np.zeros((2, len(STRETCHES)))
        for side in (0, 1):
            tails, limit = self._tails[member][:, side], limits[:, side]
            for at, stretch in enumerate(STRETCHES if spans[2, side] else ()):
                excess = tails - stretch * limit
                np.maximum(excess, 0, out=excess)
                clipping[side, at] = np.vdot(np.square(excess, out=excess), self._costs[member])
        widths = spans[:2, 0, None, None] * STRETCHES[:, None] + spans[:2, 1, None, None] * STRETCHES
        rounding = np.square(widths) * (np.square(factors[:2]) @ self._rounding[member])[:, None, None]
        errors = rounding.mean(0) + clipping[0, :, None] + clipping[1]
        if self._symmetric:
            errors[~np.eye(len(STRETCHES), dtype=bool)] = np.inf
        best = np.unravel_index(errors.argmin(), errors.shape)
        return float(errors[best]), spans[2] * STRETCHES[list(best)]
