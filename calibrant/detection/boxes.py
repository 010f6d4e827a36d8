"""The boxes found in one image: their overlaps, their suppression and their matching."""

from dataclasses import dataclass

import numpy as np

from calibrant.arrays import Array

MIN_OVERLAP = 0.5
NMS_OVERLAP = 0.65
MOST_BOXES, MOST_CANDIDATES = 300, 3000


@dataclass(frozen=True)
class Boxes:
    corners: Array
    """[boxes, 4]: left, top, right and bottom, in the pixels of the model's input."""
    scores: Array
    classes: Array
    extras: tuple[Array, ...] = ()
    """What else the model says of each box, such as its mask or keypoints."""

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, chosen: Array) -> Boxes:
        extras = tuple(extra[chosen] for extra in self.extras)
        return Boxes(self.corners[chosen], self.scores[chosen], self.classes[chosen], extras)

    def best(self, floor: float, count: int) -> Array:
        """The places of the highest scores above `floor`, highest first."""
        above = np.flatnonzero((self.scores > floor) & np.isfinite(self.corners).all(1))
        places: Array = above[np.argsort(-self.scores[above], kind="stable")[:count]]
        return places


def overlaps(first: Array, second: Array) -> Array:
    """Intersection over union of corners, which broadcast. A box without area overlaps only its equal."""
    sides = np.minimum(first[..., 2:], second[..., 2:]) - np.maximum(first[..., :2], second[..., :2])
    shared = sides.clip(0).prod(-1)
    union = sum((corners[..., 2:] - corners[..., :2]).clip(0).prod(-1) for corners in (first, second)) - shared
    return np.asarray(np.divide(shared, union, out=(first == second).all(-1).astype(float), where=union > 0))


def suppressed(boxes: Boxes, floor: float) -> Boxes:
    """Non-maximum suppression within each class."""
    left, kept = boxes.best(floor, MOST_CANDIDATES), list[int]()
    while len(left) and len(kept) < MOST_BOXES:
        best, left = left[0], left[1:]
        kept.append(best)
        is_apart = overlaps(boxes.corners[best], boxes.corners[left]) < NMS_OVERLAP
        left = left[is_apart | (boxes.classes[left] != boxes.classes[best])]
    return boxes[np.array(kept, np.intp)]


def match(first: Boxes, second: Boxes) -> tuple[Array, Array]:
    """The places of boxes that are the same in both, one to one. A box of another class is taken if none is left."""
    from scipy.optimize import linear_sum_assignment  # It takes half a second to import.

    overlap = overlaps(first.corners[:, None], second.corners[None])
    likeness = overlap + (first.classes[:, None] == second.classes) - abs(first.scores[:, None] - second.scores)
    # Confident boxes choose first: a faint duplicate must not take their partner.
    worth = (1 + likeness) * np.minimum(first.scores[:, None], second.scores) * (overlap >= MIN_OVERLAP)
    ours, theirs = linear_sum_assignment(np.nan_to_num(worth, posinf=0), maximize=True)
    real = worth[ours, theirs] > 0
    return ours[real], theirs[real]
