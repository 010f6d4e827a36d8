"""COCO's mean average precision of boxes, by pycocotools."""

import io
import math
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy.stats import t as student

from calibrant.arrays import Array
from calibrant.data.batch import Batch
from calibrant.errors import InputError
from calibrant.evaluate.detections import images_of
from calibrant.evaluate.evidence import Evidence
from calibrant.evaluate.metrics.scorer import MetricChoice, MetricResult, Outputs, Scorer
from calibrant.evaluate.outputs import OutputLayout

LOWEST_SCORE, MOST_BOXES = 0.01, 100
# The interval comes of leaving out each of so many groups of images: a bootstrap would score them a thousand times.
GROUPS = 20
# Below this, the boxes or the classes are not the labels', and no model could lose anything.
LEAST_PRECISION = 0.02


class MeanPrecision(Scorer):
    @staticmethod
    def can_read(output: Evidence) -> bool:
        return output.head is not None

    def __init__(self, choice: MetricChoice, layouts: Sequence[OutputLayout]) -> None:
        super().__init__(choice, layouts)
        self._head = next(layout.head for layout in layouts if layout.head)

    def observe(self, outputs: Outputs, batch: Batch) -> list[Any]:
        found = (self._head.detections(lines, LOWEST_SCORE) for lines in images_of(self._head, outputs, batch))
        tables = (np.column_stack([boxes.corners, boxes.classes, boxes.scores])[:MOST_BOXES] for boxes in found)
        return [(batch.label(row), table) for row, table in enumerate(tables)]

    def check_base(self, answers: Iterator[tuple[Batch, list[Array]]]) -> None:
        images = [image for batch, outputs in answers for image in self.observe(outputs, batch)]
        if not (precision := _Evaluation(images).precision()) >= LEAST_PRECISION:
            raise InputError(
                f"The FP32 model's mAP is {np.nan_to_num(precision):.3f}, so its boxes or classes are not those of the "
                "labels. If its classes are COCO's category ids, set reading.category_ids=true; else list their names "
                "in reading.classes. If its boxes are top, left, bottom, right, set gate.outputs.boxes=yxyx."
            )

    def result(self) -> MetricResult:
        evaluations, rows = [_Evaluation(images) for images in self.observed], len(self.observed[0])
        base, other = (each.precision() for each in evaluations)
        groups = min(GROUPS, rows)
        gaps = np.array([[each.precision(range(at, rows, groups)) for each in evaluations] for at in range(groups)])
        error = math.sqrt((groups - 1) * np.nanvar(gaps[:, 0] - gaps[:, 1]))
        reach = error * student.ppf((1 + self.choice.confidence) / 2, max(groups - 1, 1))
        return self._conclude(base, other, (base - other - reach, base - other + reach), rows)


class _Evaluation:
    """Of each image's labelled boxes and found ones. They are matched once, and summed up for any set of images."""

    def __init__(self, images: Sequence[tuple[Array, Array]]) -> None:
        classes = sorted({_class_of(box) for labelled, _ in images for box in labelled})
        with redirect_stdout(io.StringIO()):
            self._coco = COCOeval(*(_as_coco(side, classes) for side in zip(*images, strict=True)), "bbox")
            settings = self._coco.params
            settings.maxDets, settings.areaRng, settings.areaRngLbl = [MOST_BOXES], [[0, math.inf]], ["all"]
            self._coco.evaluate()
        self._matches = self._coco.evalImgs

    def precision(self, without: range = range(0)) -> float:
        self._coco.evalImgs = [each if each and each["image_id"] not in without else None for each in self._matches]
        if not any(self._coco.evalImgs):
            return math.nan
        with redirect_stdout(io.StringIO()):
            self._coco.accumulate()
        known = self._coco.eval["precision"][self._coco.eval["precision"] >= 0]
        return float(known.mean()) if known.size else math.nan


def _as_coco(images: Sequence[Array], classes: list[int]) -> COCO:
    boxes = ((image, box) for image, table in enumerate(images) for box in table.tolist())
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image} for image in range(len(images))],
        "categories": [{"id": number} for number in classes],
        "annotations": [
            {
                "id": number,
                "image_id": image,
                "category_id": _class_of(box),
                "iscrowd": box[4] < 0,
                "bbox": [*box[:2], box[2] - box[0], box[3] - box[1]],
                "area": abs((box[2] - box[0]) * (box[3] - box[1])),
                "score": box[-1],
            }
            for number, (image, box) in enumerate(boxes, 1)
        ],
    }
    coco.createIndex()
    return coco


def _class_of(box: Sequence[float]) -> int:
    return int(max(box[4], -1 - box[4]))
