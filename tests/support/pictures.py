"""Pictures that are the same everywhere, and a few figures that tell what was made of them."""

import numpy as np
from PIL import Image

# Wide, tall and partly transparent, and square.
SIZES = ((97, 151, 3), (203, 90, 4), (64, 64, 3))


def _scrambled(shape):
    return (np.arange(np.prod(shape), dtype=np.int64).reshape(shape) ** 2 % 9973) / 9973


def picture(number):
    return Image.fromarray((_scrambled(SIZES[number]) * 256).astype(np.uint8))


def figures(pixels):
    """The shape, each channel's mean, and a sum that any moved pixel changes."""
    weights = _scrambled(pixels.shape) - 0.5
    numbers = (*pixels.mean(axis=(1, 2), dtype=float), (pixels * weights).sum() / pixels.size**0.5)
    return [*pixels.shape, *(round(float(number), 5) for number in numbers)]
