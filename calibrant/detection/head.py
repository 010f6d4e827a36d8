"""Where a detector's outputs hold boxes, scores and classes, and how they are decoded."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

import numpy as np

from calibrant.arrays import Array, Feeds
from calibrant.detection.boxes import MOST_CANDIDATES, Boxes, suppressed
from calibrant.records import Record

Size = tuple[int, int]
"""Height and width."""
BoxFormat = Literal["xyxy", "yxyx", "cxcywh", "grid"]
COLOURS = (3, 1, 4)


class Columns(Record):
    """Of an output that is seen as a table with a line for each box."""

    output: int
    start: int = 0
    stop: int | None = None
    step: int = 1
    axis: Literal[0, 1] | None = None
    """Of keypoints: whether these are their x or their y."""


class Head(Record):
    name: str
    box: Columns
    scores: Columns
    """One score, or one for each class."""
    objectness: Columns | None = None
    label: Columns | None = None
    image: Columns | None = None
    """Which image of the batch a line is of, in a list without a batch axis."""
    count: int | None = None
    """The output that says how many lines are real."""
    extras: tuple[Columns, ...] = ()
    batched: bool = True
    transposed: bool = False
    """Whether the lines run along the last axis."""
    activation: Literal["sigmoid", "softmax"] | None = None
    """A softmax's last class is "no object"."""
    box_format: BoxFormat = "xyxy"
    """`grid` is YOLOX's: the centre's offset from its cell and the logarithm of the size, in strides."""
    strides: tuple[int, ...] = ()
    is_relative: bool = False
    """Whether the image's sides are 1."""
    is_dense: bool = False
    """Whether each line belongs to a fixed place in the image, and NMS is still to come."""
    length: int | None = None
    """The number of lines, if a list always has the same."""
    min_score: float = 0
    """From which score on a box counts as found."""
    cut: float = 0
    """The score below which the model's own NMS seems to drop boxes."""

    @property
    def outputs(self) -> list[int]:
        """All that it reads, that of the boxes first."""
        used = (self.box, self.scores, self.objectness, self.label, *self.extras)
        counts = [] if self.count is None else [self.count]
        return list(dict.fromkeys([*(columns.output for columns in used if columns), *counts]))

    def table(self, outputs: Sequence[Array], columns: Columns) -> Array:
        """[images, lines, columns]"""
        output = outputs[columns.output] if self.batched else outputs[columns.output][None]
        output = output.swapaxes(1, 2) if self.transposed else output
        table = output.reshape(*output.shape[:2], math.prod(output.shape[2:]))
        return table[..., columns.start : columns.stop : columns.step]

    def lines(self, outputs: Sequence[Array], size: Size, images: int = 1) -> list[Boxes]:
        """Each image's lines as boxes, however faint. `images` matters only to a list without a batch axis."""
        with np.errstate(all="ignore"):
            corners, (scores, classes) = self._corners(self.table(outputs, self.box), size), self._scores(outputs)
        extras = [self.table(outputs, columns) for columns in self.extras]
        found = [
            Boxes(corners[at], scores[at], classes[at], tuple(extra[at] for extra in extras))
            for at in range(len(scores))
        ]
        if self.count is not None:
            counts = outputs[self.count].ravel()
            found = [boxes[np.arange(len(boxes)) < count] for boxes, count in zip(found, counts, strict=True)]
        if self.image:
            return [found[0][self.table(outputs, self.image).ravel() == image] for image in range(images)]
        return found if self.batched else found * images

    def detections(self, lines: Boxes, floor: float) -> Boxes:
        """What a user of the model gets, down to a score."""
        return suppressed(lines, floor) if self.is_dense else lines[lines.best(floor, MOST_CANDIDATES)]

    def _scores(self, outputs: Sequence[Array]) -> tuple[Array, Array]:
        scores = self.table(outputs, self.scores)
        if self.activation == "softmax":
            scores = np.exp(scores - scores.max(2, keepdims=True), dtype=np.float32)
            scores = scores[..., :-1] / scores.sum(2, keepdims=True)
        best = scores.max(2).astype(np.float64)
        if self.activation == "sigmoid":
            best = 1 / (1 + np.exp(-best))
        if self.objectness:
            best *= self.table(outputs, self.objectness)[..., 0]
        return best, self.table(outputs, self.label)[..., 0].astype(np.int64) if self.label else scores.argmax(2)

    def _corners(self, box: Array, size: Size) -> Array:
        box = box.astype(np.float64)
        first, second = box[..., :2], box[..., 2:]
        if self.box_format == "grid":
            cells = grid_cells(size, self.strides)
            first, second = (first + cells[:, :2]) * cells[:, 2:], np.exp(second) * cells[:, 2:]
        if self.box_format == "yxyx":
            first, second = first[..., ::-1], second[..., ::-1]
        elif self.box_format != "xyxy":
            first, second = first - second / 2, first + second / 2
        corners = np.concatenate([first, second], -1)
        return corners * np.tile(size[::-1], 2) if self.is_relative else corners


@lru_cache(maxsize=16)
def grid_cells(size: Size, strides: tuple[int, ...]) -> Array:
    """The column, row and stride of each cell, level by level."""
    levels = ((np.indices([math.ceil(side / stride) for side in size]).reshape(2, -1), stride) for stride in strides)
    return np.concatenate([np.stack([x, y, np.full_like(x, stride)], 1) for (y, x), stride in levels])


def image_size(feeds: Feeds) -> Size | None:
    """Of the largest feed, if it has the shape of images."""
    shape = max(feeds.values(), key=np.size).shape if feeds else ()
    if len(shape) not in (3, 4):
        return None
    first, middle, last = shape[-3:]
    sizes = ((middle, last) if first == count else (first, middle) for count in COLOURS if count in (first, last))
    return next(sizes, None)
