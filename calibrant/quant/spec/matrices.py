"""A dense or Conv weight as the matrices that its kernel multiplies by: [groups, reduction, outputs].

The reduction axis is in the integer kernel's own order, which for Conv is kernel position, then channel.
"""

import math

import numpy as np
from numpy.typing import NDArray

from calibrant.arrays import Array
from calibrant.quant.spec.plan import Layer


def to_matrices(layer: Layer, weight: Array) -> Array:
    if layer.kind == "dense":
        return (weight if layer.axis == 1 else weight.T)[None]
    outputs, channels = layer.shape[0] // layer.groups, layer.shape[1]
    grouped = weight.reshape(layer.groups, outputs, channels, -1)
    return grouped.transpose(0, 3, 2, 1).reshape(layer.groups, -1, outputs)


def from_matrices(layer: Layer, matrices: Array) -> Array:
    if layer.kind == "dense":
        return np.asarray(matrices[0] if layer.axis == 1 else matrices[0].T)
    grouped = matrices.reshape(layer.groups, -1, layer.shape[1], matrices.shape[2])
    return grouped.transpose(0, 3, 2, 1).reshape(layer.shape)


def input_channels(layer: Layer) -> int:
    return layer.shape[1 - layer.axis] * layer.groups


def row_channels(layer: Layer) -> NDArray[np.intp]:
    """The input channel that each row of the matrices multiplies: [groups, reduction]."""
    return np.tile(np.arange(input_channels(layer)).reshape(layer.groups, -1), math.prod(layer.shape[2:]))


def per_row(layer: Layer, by_channel: Array) -> Array:
    """A figure for each input channel, or one for all, as one for each row of the matrices."""
    return np.broadcast_to(by_channel, input_channels(layer))[row_channels(layer)]


def along_outputs(layer: Layer, by_output: Array) -> Array:
    """A figure for each output channel, shaped to broadcast over the weight."""
    return by_output.reshape(-1, *[1] * (len(layer.shape) - 1 - layer.axis))


def along_inputs(layer: Layer, by_channel: Array) -> Array:
    """A figure for each input channel, or one for all, shaped to broadcast over the weight."""
    if layer.kind == "dense":
        return by_channel.reshape(-1, *[1] * layer.axis)
    if layer.groups > 1 and by_channel.size > 1:
        by_channel = np.repeat(by_channel.reshape(layer.groups, -1), layer.shape[0] // layer.groups, 0)
    return by_channel.reshape(*by_channel.shape, *[1] * (len(layer.shape) - 2))


def row_blocks(layer: Layer, largest: int) -> NDArray[np.intp]:
    """The rows in equal blocks of whole channels and whole pairs, each within `largest` if possible: [block, row]."""
    channels, taps = layer.shape[1 - layer.axis], math.prod(layer.shape[2:])
    counts = [1, *(count for count in range(2, channels // 16 + 1) if channels % (2 * count) == 0)]
    count = next((count for count in counts if channels * taps <= largest * count), counts[-1])
    return np.arange(channels * taps).reshape(taps, count, -1).swapaxes(0, 1).reshape(count, -1)


def group_samples(layer: Layer, samples: NDArray[np.float32]) -> NDArray[np.float32]:
    """Samples of [position, kernel position x channel] as [groups, position, reduction]."""
    split = samples.reshape(len(samples), math.prod(layer.shape[2:]), layer.groups, -1)
    return split.transpose(2, 0, 1, 3).reshape(layer.groups, len(samples), -1)


def is_depthwise(layer: Layer) -> bool:
    return layer.groups > 1 and layer.shape[:2] == (layer.groups, 1)
