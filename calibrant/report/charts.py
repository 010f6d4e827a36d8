"""The geometry of the report's charts. The template only draws it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

WIDTH, HEIGHT = 960, 250
LEFT, RIGHT, TOP, BOTTOM = 64, 944, 12, 206
MOST_TICKS = 8


@dataclass(frozen=True)
class Mark:
    """A dot at `y`, or a bar from `base` to `y`."""

    x: float
    y: float
    style: str
    title: str
    base: float | None = None


@dataclass(frozen=True)
class Axis:
    title: str
    ticks: Sequence[float]
    low: float
    high: float
    warp: Callable[[float], float] = float

    def place(self, value: float, start: int, end: int) -> float:
        low, high = self.warp(self.low), self.warp(self.high)
        share = (self.warp(min(max(value, self.low), self.high)) - low) / (high - low)
        return round(start + share * (end - start), 1)


@dataclass(frozen=True)
class Chart:
    across: Axis
    up: Axis
    marks: Sequence[Mark]
    joined: bool = False
    rule: tuple[float, str] | None = None
    """A level line and its label."""

    def x(self, value: float) -> float:
        return self.across.place(value, LEFT, RIGHT)

    def y(self, value: float) -> float:
        return self.up.place(value, BOTTOM, TOP)

    @property
    def thickness(self) -> float:
        """Of a bar, so that neighbours stay apart for as long as a pixel allows."""
        return round(min(14, max(0.8, 0.7 * (RIGHT - LEFT) / len({mark.x for mark in self.marks}))), 1)


def linear(title: str, values: Sequence[float]) -> Axis:
    low, high = min(values), max(values)
    step = _round_step((high - low) or abs(high) or 1)
    first, last = math.floor(low / step - 0.1), math.ceil(high / step + 0.1)
    first = max(first, 0) if low >= 0 else first
    return Axis(title, [index * step for index in range(first, last + 1)], first * step, last * step)


def counting(title: str, count: int) -> Axis:
    step = max(1, round(_round_step(count)))
    return Axis(title, sorted({1, *range(step, count + 1, step)}), 0.3, count + 0.7)


def logarithmic(title: str, values: Sequence[float]) -> Axis:
    """Values of 0 and infinite ones are drawn at the ends."""
    powers = [math.log10(value) for value in values if 0 < value < math.inf] or [0]
    last = math.floor(max(powers)) + 1
    first = max(math.ceil(min(powers)) - 1, last - MOST_TICKS)
    return Axis(title, [10.0**power for power in range(first, last + 1)], 10.0**first, 10.0**last, math.log10)


def signed_logarithmic(title: str, values: Sequence[float]) -> Axis:
    """Linear near 0, for ranges of very different sizes on both sides of it."""
    last = math.floor(math.log10(max(map(abs, values)) or 1))
    sizes = [10.0**power for power in range(last - 2, last + 1)]
    low, high = 1.3 * min(*values, -sizes[0]), 1.3 * max(*values, sizes[0])
    ticks = [tick for tick in (0, *sizes, *(-size for size in sizes)) if low <= tick <= high]
    return Axis(title, ticks, low, high, lambda value: math.asinh(2 * value / sizes[0]))


def _round_step(span: float) -> float:
    least = span / (MOST_TICKS - 2)
    unit = 10.0 ** math.floor(math.log10(least))
    return next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= least)
