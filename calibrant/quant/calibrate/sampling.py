"""Picks tokens, pixels and Conv patches from activations.

Each data row gives the same number of positions, chosen by its content's hash. So the sample does not depend on
batch size, order or sharding, and does not grow with the data.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from calibrant.arrays import Array, Floats, Indices
from calibrant.data.batch import Batch
from calibrant.quant.spec.plan import Variable, Window


@dataclass(frozen=True)
class SampledValues:
    """Values at some positions: [position, width]."""

    keys: NDArray[np.uint64]
    positions: Indices
    values: Floats


def scramble(numbers: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The SplitMix64 finalizer: the splits were made from the keys' own bits, so those are not random here."""
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        numbers = (numbers ^ (numbers >> np.uint64(shift))) * np.uint64(multiplier)
    return numbers ^ (numbers >> np.uint64(31))


def fold_of(keys: NDArray[np.uint64]) -> Indices:
    """Which half of the statistics a row belongs to. Ranges from one half are tried on the other."""
    return (scramble(keys) & np.uint64(1)).astype(np.intp)


def by_row(array: Floats, variable: Variable, batch: Batch) -> list[Floats]:
    """Each real row's activations as [position, channel], without its padding."""
    fed = batch.fed_rows
    if batch.mask is not None and variable.axis == -1:
        # After `skip-padding`, the rows' real tokens lie end to end. The first is there even if it is padding.
        packed = batch.mask | (np.arange(batch.mask.shape[1]) == 0)
        if array.shape == (1, packed.sum(), variable.channels):
            real = array[0] if batch.mask[:, 0].all() else array[0, batch.mask[packed]]
            return np.split(real, np.cumsum(batch.mask.sum(1))[:-1])[: len(batch)]
    if variable.axis == -1 and array.ndim > 2 and array.shape[1] == fed != len(array):
        # Time comes before the batch.
        array = array.swapaxes(0, 1)
    if array.size % (fed * variable.channels) or (variable.axis == 1 and len(array) % fed):
        fed = 1
    if variable.axis == 1 and variable.channels > 1:
        pixels = array.reshape(fed, len(array) // fed, variable.channels, -1).swapaxes(2, 3)
        rows = [row[0] if len(row) == 1 else row.reshape(-1, variable.channels) for row in pixels]
    else:
        rows = list(array.reshape(fed, -1, variable.channels))
    if batch.mask is not None and (fed, len(rows[0])) == batch.mask.shape:
        rows = [row[real] for row, real in zip(rows, batch.mask, strict=True)]
    return rows[: len(batch)]


def pick(key: np.uint64, count: int, quota: int, salt: int, *, with_first: bool = False) -> Indices:
    """One position from each of `quota` equal stretches of `count`."""
    if count <= quota:
        return np.arange(count)
    stretches = np.arange(quota, dtype=np.uint64)
    offsets = scramble(key ^ scramble(stretches + np.uint64(salt * quota + 1))) / 2.0**64
    offsets[0] *= not with_first
    edges = np.arange(quota + 1) * count // quota
    return np.minimum(edges[:-1] + (offsets * np.diff(edges)).astype(np.intp), count - 1)


def output_grid(window: Window, size: tuple[int, ...]) -> tuple[Array, Array]:
    """A Conv's output size, and its padding before each axis."""
    sizes, strides = np.array(size), np.array(window.strides)
    span = (np.array(window.kernel) - 1) * window.dilations + 1
    if window.auto_pad.startswith("SAME"):
        grid = -(-sizes // strides)
        total = np.maximum((grid - 1) * strides + span - sizes, 0)
        return grid, (total + (window.auto_pad == "SAME_LOWER")) // 2
    before, after = np.reshape(window.pads, (2, -1))
    return (sizes + before + after - span) // strides + 1, before


def patches(image: Floats, window: Window, key: np.uint64, quota: int, salt: int) -> tuple[Indices, Floats]:
    """What a Conv multiplies at some output pixels of one image: [position, kernel position x channel]."""
    size = image.shape[1:]
    grid, before = output_grid(window, size)
    positions = pick(key, int(math.prod(grid)), quota, salt)
    corners = np.stack(np.unravel_index(positions, tuple(grid)), -1) * window.strides - before
    taps = corners[:, None] + np.indices(window.kernel).reshape(len(size), -1).T * window.dilations
    flat = np.ravel_multi_index(tuple(np.moveaxis(taps, -1, 0)), size, mode="clip")
    values = image.reshape(len(image), -1).take(flat.reshape(-1), 1).T.reshape(*flat.shape, -1)
    values[((taps < 0) | (taps >= size)).any(-1)] = 0
    return positions, values.reshape(len(positions), -1)
