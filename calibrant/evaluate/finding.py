"""Settles whether a reference is a detector's, and refuses rows on which it finds too little to judge by."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain

import numpy as np

from calibrant.arrays import Array
from calibrant.config.gate import OutputOptions
from calibrant.data.batch import Batch
from calibrant.detection.head import Head, image_size
from calibrant.detection.recognition import Clues, recognise
from calibrant.errors import InputError
from calibrant.evaluate.detections import FEWEST_BOXES, HIGHEST_CUT, RAMP, images_of

TELLING_ROWS = 32
Answers = Callable[[int | None], Iterator[tuple[Batch, list[Array]]]]
"""FP32's outputs on about so many rows, or on all."""


def find_head(
    clues: Clues, names: Sequence[str], answers: Answers, options: OutputOptions
) -> tuple[Head | None, tuple[int, ...]]:
    """The head if there is one, and the batches in which it finds something."""
    # A list is short, and may be empty on most rows.
    sample = answers(None if clues.suppressed else TELLING_ROWS)
    first = next(sample)
    if not image_size(first[0].feeds):
        return None, ()
    without = [index for index, name in enumerate(names) if name in options.kinds]
    seen = [(image_size(batch.feeds), outputs) for batch, outputs in chain([first], sample)]
    if not (head := recognise(clues, seen, without=without)):
        return None, ()
    head = head.model_copy(update={"box_format": options.boxes or head.box_format})
    scores = [_scores(head, *answer, options.min_score) for answer in answers(None)]
    # NMS has a threshold of its own, which shows in the weakest box.
    cut = float(np.concatenate(scores).min(initial=HIGHEST_CUT)) if head.box.output in clues.suppressed else 0
    threshold = max(options.min_score, cut)
    counts = np.array([((each - threshold) / RAMP).clip(0, 1).sum() for each in scores])
    if counts.sum() < FEWEST_BOXES:
        name = names[head.box.output]
        raise InputError(
            f"Output {name!r} is {head.name}, and the FP32 model finds too little in the data to judge another by: "
            f"{sum(map(len, scores))} boxes with a score above {options.min_score:g} in the held-out images, where "
            f"{FEWEST_BOXES} confident ones are needed. Give more images that show what it detects, and check the "
            "range of their pixels (reading.image). For a model whose scores are low, lower gate.outputs.min_score; "
            f"for one that is no detector, set gate.outputs.kinds.{name}=values."
        )
    return head.model_copy(update={"min_score": options.min_score, "cut": cut}), tuple(np.flatnonzero(counts).tolist())


def _scores(head: Head, batch: Batch, outputs: list[Array], floor: float) -> Array:
    return np.concatenate([head.detections(lines, floor).scores for lines in images_of(head, outputs, batch)])
