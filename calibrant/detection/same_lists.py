"""Puts two float models' lists of detections in one order. Rounding alone can swap near ties, or cut one off."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from calibrant.arrays import Feeds
from calibrant.detection.boxes import Boxes, match
from calibrant.detection.head import image_size
from calibrant.detection.recognition import Clues, recognise

TIE = 1e-3
MOST_UNMATCHED = 0.05


def in_one_order(clues: Clues, feeds: Feeds, *answers: Sequence[Any]) -> tuple[list[Any], list[Any]] | None:
    """What to compare in place of both models' outputs. None if those hold no such lists, or other boxes."""
    size = image_size(feeds)
    if not (size and (head := recognise(clues, [(size, answers[0])]))) or head.is_dense:
        return None
    if any(np.ndim(want) != np.ndim(got) for want, got in zip(*answers, strict=True)):
        return None
    wanted, given = ([each for index, each in enumerate(outputs) if index not in head.outputs] for outputs in answers)
    images = len(max(feeds.values(), key=np.size))
    for lines in zip(*(head.lines(outputs, size, images) for outputs in answers), strict=True):
        want, got = (head.detections(each, 0) for each in lines)
        ours, theirs = match(want, got)
        # TopK may end its list in any of the boxes that tie with the weakest.
        floor = want.scores.min(initial=1) + TIE if head.box.output not in clues.suppressed else 0
        alone = np.concatenate([np.delete(want.scores, ours), np.delete(got.scores, theirs)])
        if np.count_nonzero(alone > floor) > MOST_UNMATCHED * len(want):
            return None
        above = np.maximum(want.scores[ours], got.scores[theirs]) > floor
        wanted += _arrays(want[ours[above]])
        given += _arrays(got[theirs[above]])
    return wanted, given


def _arrays(boxes: Boxes) -> list[Any]:
    return [boxes.corners, boxes.scores, boxes.classes, *boxes.extras]
