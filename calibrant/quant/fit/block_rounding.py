"""Rounds a weight to 8 or 4 bits, with a scale for each block of an output's weights."""

from dataclasses import dataclass

import numpy as np

from calibrant.arrays import Array, Floats
from calibrant.quant.fit.rounding import Gptq, feed_back
from calibrant.quant.spec.blocks import in_blocks
from calibrant.quant.spec.encoding import TOP
from calibrant.quant.spec.precision import Precision

SMALLEST_SCALE = np.float32(1e-24)
# Shares of a block's range. With 16 levels, finer steps are worth clipping a few weights.
SHRINKS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.72)


@dataclass(frozen=True)
class Grid:
    """weight = (level - zero_point) * scale. Both are [output, block, 1]."""

    scales: Floats
    zero_points: Floats
    top: int

    def levels(self, blocks: Floats) -> Floats:
        levels = blocks / self.scales
        np.rint(levels, out=levels)
        levels += self.zero_points
        return np.asarray(np.clip(levels, 0, self.top, out=levels))

    def values(self, levels: Array) -> Floats:
        values = levels - self.zero_points
        values *= self.scales
        return np.asarray(values)


def round_blocks(
    ideal: Floats, precision: Precision, block: int, loudness: Floats, gptq: Gptq | None, factors: Floats
) -> tuple[Floats, Grid]:
    """`ideal`, [row, output], has the `factors` in it. `loudness` is what an error in each of its rows costs."""
    blocks = in_blocks(np.ascontiguousarray(ideal.T), block)
    grid = _best_grid(blocks, 2**precision.bits - 1, in_blocks(loudness, block))
    if gptq is not None:
        scales, zero_points = (np.ascontiguousarray(each[..., 0].T) for each in (grid.scales, grid.zero_points))
        lowest, highest = -zero_points * scales, (grid.top - zero_points) * scales

        def snap(rows: Floats, row: int) -> None:
            values, at = rows[:, row], gptq.order[:, row] // block
            steps = scales[at]
            values /= steps
            np.rint(values, out=values)
            values *= steps
            np.maximum(values, lowest[at], out=values)
            np.minimum(values, highest[at], out=values)

        blocks = in_blocks(np.ascontiguousarray(feed_back(ideal[None], gptq, factors[None], snap)[0].T), block)
    return grid.levels(blocks), grid


def _best_grid(blocks: Floats, top: int, loudness: Floats) -> Grid:
    low, high = np.minimum(blocks.min(-1, keepdims=True), 0), np.maximum(blocks.max(-1, keepdims=True), 0)

    def shrunk(share: float) -> Grid:
        scales = np.maximum((high - low) * np.float32(share / top), SMALLEST_SCALE)
        return Grid(scales, np.clip(np.rint(top / 2 - (high + low) / 2 / scales), 0, top), top)

    best, least = shrunk(1), np.full_like(low, np.inf)
    for grid in map(shrunk, SHRINKS if top < TOP else ()):
        errors = grid.values(grid.levels(blocks))
        errors -= blocks
        error = np.einsum("nbk,nbk,bk->nb", errors, errors, loudness)[..., None]
        better = error < least
        for kept, tried in ((least, error), (best.scales, grid.scales), (best.zero_points, grid.zero_points)):
            np.copyto(kept, tried, where=better)
    return best
