"""A dense or Conv weight as the matrices that its kernel multiplies by: [groups, reduction, outputs].

The reduction axis is in the integer kernel's own order, which for Conv is kernel position, then channel.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calibrant.quantization.plan import Layer


def to_matrices(layer: Layer, weight: NDArray[Any]) -> NDArray[Any]:
    if layer.kind == "dense":
        return (weight if layer.axis == 1 else weight.T)[None]
    outputs, channels = layer.shape[0] // layer.groups, layer.shape[1]
    grouped = weight.reshape(layer.groups, outputs, channels, -1)
    return grouped.transpose(0, 3, 2, 1).reshape(layer.groups, -1, outputs)


def from_matrices(layer: Layer, matrices: NDArray[Any]) -> NDArray[Any]:
    """The layout that the integer operator takes: [inputs, outputs] for a dense layer, the source's for Conv."""
    if layer.kind == "dense":
        return np.asarray(matrices[0])
    grouped = matrices.reshape(layer.groups, -1, layer.shape[1], matrices.shape[2])
    return grouped.transpose(0, 3, 2, 1).reshape(layer.shape)


def input_channels(layer: Layer) -> int:
    return layer.shape[1 - layer.axis] * layer.groups


def row_channels(layer: Layer) -> NDArray[np.intp]:
    """The input channel that each row of the matrices multiplies: [groups, reduction]."""
    return np.tile(np.arange(input_channels(layer)).reshape(layer.groups, -1), math.prod(layer.shape[2:]))


def group_samples(layer: Layer, samples: NDArray[np.float32]) -> NDArray[np.float32]:
    """Samples of [position, kernel position x channel] as [groups, position, reduction]."""
    split = samples.reshape(len(samples), math.prod(layer.shape[2:]), layer.groups, -1)
    return split.transpose(2, 0, 1, 3).reshape(layer.groups, len(samples), -1)


def is_depthwise(layer: Layer) -> bool:
    return layer.groups > 1 and layer.shape[:2] == (layer.groups, 1)
