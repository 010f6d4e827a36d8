"""Block-wise weights, laid out as MatMulNBits reads them: [output, block, weight], with two 4-bit weights to a byte."""

import math

import numpy as np
from numpy.typing import NDArray

from calibrant.arrays import Array
from calibrant.quant.spec.plan import Layer
from calibrant.quant.spec.precision import Precision

# The kernel is no faster than FP32 with smaller blocks. Larger ones add more error than they save time.
BLOCKS = 64, 32


def width_of(layer: Layer) -> int:
    """How many weights an output, or a table's row, has."""
    return layer.shape[1 - layer.axis]


def has_blocks(layer: Layer) -> bool:
    """Whether its weight can be block-wise. A narrower one would be mostly padding."""
    return (layer.kind == "table" or (layer.kind == "dense" and layer.reads is not None)) and width_of(layer) >= min(
        BLOCKS
    )


def block_bytes(layer: Layer, precision: Precision) -> int:
    block = block_of(width_of(layer))
    count = math.ceil(width_of(layer) / block)
    zero_points = math.ceil(count * precision.bits / 8)
    return layer.shape[layer.axis] * (count * (block * precision.bits // 8 + 4) + zero_points)


def block_of(width: int) -> int:
    """The block that takes least space with its scale, once the width is padded to whole blocks."""
    return min(BLOCKS, key=lambda block: math.ceil(width / block) * (block + 4))


def in_blocks(values: Array, block: int) -> Array:
    """The last axis as [block, element], padded with zeros."""
    if spare := -values.shape[-1] % block:
        values = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, spare)])
    return values.reshape(*values.shape[:-1], -1, block)


def from_blocks(blocks: Array, width: int) -> Array:
    return blocks.reshape(*blocks.shape[:-2], -1)[..., :width]


def pack(levels: Array, bits: int) -> NDArray[np.uint8]:
    """Along the last axis, with the first of each pair in the low bits."""
    pairs = in_blocks(levels.astype(np.uint8), 8 // bits)
    return np.asarray(pairs[..., 0] if bits == 8 else pairs[..., 0] | pairs[..., 1] << 4)


def unpack(packed: Array, bits: int, count: int) -> Array:
    return packed if bits == 8 else from_blocks(np.stack([packed & 15, packed >> 4], -1), count)
