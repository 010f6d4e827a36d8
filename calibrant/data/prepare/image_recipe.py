"""How an image becomes a tensor: geometry on 8-bit pixels, then an affine map for each channel, then padding."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from calibrant.arrays import Array
from calibrant.config.reading import ImageOptions

Size = tuple[int, int]
"""Height and width."""
Sizing = Callable[[Size], Size]
Padding = Callable[[Size], tuple[Size, Size]]
"""The rows above and below an image of a size, and the columns to its left and right."""


class ImageRecipe(NamedTuple):
    options: ImageOptions
    sizing: Sizing | None = None
    """The size to resize to, by a rule that `options.resize` cannot state."""
    padding: Padding | None = None
    """With zeros, after normalizing."""
    drops_alpha: bool = False

    def overridden(self, options: ImageOptions) -> ImageRecipe:
        given = options.model_dump(exclude_none=True)
        sizing = self.sizing if given.keys().isdisjoint(("resize", "longest")) else None
        if options.letterbox:
            given = dict.fromkeys(("crop", "longest")) | given
        return self._replace(options=self.options.model_copy(update=given), sizing=sizing)


class Placement(NamedTuple):
    """Where an image lies in the pixels that a model gets. A crop makes `corner` negative."""

    given: Size
    resized: Size
    corner: Size
    whole: Size

    def moved(self, corners: Array, *, is_relative: bool) -> Array:
        """Boxes' left, top, right and bottom, from the given image into the model's, and cut to it."""
        given, resized, corner, whole = (np.tile(size[::-1], 2) for size in self)
        return np.asarray((corners * resized / (1 if is_relative else given) + corner).clip(0, whole))


def by_shorter_side(size: Size, *, shorter: int, longest: int | None) -> Size:
    short, long = sorted(size)
    longer = shorter * long // short
    if longest and longer > longest:
        shorter, longer = round(longest * short / long), longest
    return (shorter, longer) if size[0] <= size[1] else (longer, shorter)


def as_detr(size: Size, *, shorter: int, longest: int, is_yolos: bool) -> Size:
    """`by_shorter_side`, rounded as DETR's processor does. YOLOS's then cuts both sides to whole patches."""
    short, long = sorted(size)
    exact = longest * short / long if long / short * shorter > longest else shorter
    is_tall = size[0] > size[1]
    if round(exact) != short or (is_yolos and is_tall):
        short, long = round(exact), int(exact * long / short)
    size = (long, short) if is_tall else (short, long)
    return down_to_multiple(size, multiple=16) if is_yolos else size


def inside(size: Size, *, box: Size) -> Size:
    return fitted(size, box=box, rounding=int)


def fitted(size: Size, *, box: tuple[int | None, int | None], rounding: Callable[[float], int]) -> Size:
    """As large as the sides of the box that are set allow. YOLOX rounds down, and Ultralytics to the nearest."""
    ratio = min((most / side for most, side in zip(box, size, strict=True) if most), default=1)
    return rounding(size[0] * ratio), rounding(size[1] * ratio)


def near(size: Size, *, box: Size, keeps_aspect: bool, multiple: int) -> Size:
    """With `keeps_aspect`, the side that changes less gets the box's length."""
    ratios = [box[0] / size[0], box[1] / size[1]]
    if keeps_aspect:
        ratios = [min(ratios, key=lambda ratio: abs(1 - ratio))] * 2
    height, width = (round(ratio * side / multiple) * multiple for ratio, side in zip(ratios, size, strict=True))
    return height, width


def down_to_multiple(size: Size, *, multiple: int) -> Size:
    return size[0] - size[0] % multiple, size[1] - size[1] % multiple


def pad_to_box(size: Size, *, box: Size) -> tuple[Size, Size]:
    return (0, box[0] - size[0]), (0, box[1] - size[1])


def pad_to_multiple(size: Size, *, multiple: int) -> tuple[Size, Size]:
    rows, columns = -size[0] % multiple, -size[1] % multiple
    return (rows // 2, rows - rows // 2), (columns // 2, columns - columns // 2)
