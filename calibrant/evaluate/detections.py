"""Compares a detector with FP32 by the boxes that both find, whatever their places in the outputs."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from calibrant.arrays import Array
from calibrant.data.batch import Batch
from calibrant.detection.boxes import MIN_OVERLAP, Boxes, match, overlaps
from calibrant.detection.head import Columns, Head, image_size
from calibrant.evaluate import row_sums as d
from calibrant.evaluate.accumulator import Deviation, noise_ratio
from calibrant.evaluate.outputs import OutputLayout

# With fewer than this, agreement shows nothing.
FEWEST_BOXES = 8
# A box counts in full this far above the threshold, so that one which only just crosses it is neither lost nor new.
RAMP = 0.1
# A box's partner may have this share of the threshold for a score.
FAINT = 0.4
# COCO's strictest overlap. Credit falls from there to its loosest, as its mean precision does.
FULL_OVERLAP = 0.95
# The lowest score that a list is taken to be cut at.
HIGHEST_CUT = 0.8
# An image is ruined when it loses this share of its boxes, and at least so many.
RUINED_SHARE, RUINED_BOXES = 0.75, 5
# A near tie in NMS swaps one box for another, however alike the models. One is forgiven if scores are this close.
TIED_BOXES, TIED_NOISE = 2, 1e-3
# Of few boxes, no more than this share is.
TIED_SHARE = 0.1
# The smooth error is of an image's best lines, less the share of a list's that NMS or TopK may have swapped.
SMOOTH_LINES, SWAPPED = 64, 0.1
# With these weights it is near the SQNR limit's 0.01 where the agreement is near its own.
CORNER_WEIGHT, SCORE_WEIGHT = 16, 4
FOUND, WEIGHT, LOST, NOT_FINITE = range(4)


def images_of(head: Head, outputs: Sequence[Array], batch: Batch) -> list[Boxes]:
    """The lines of each real image. Feeds that are compared as one row may hold several."""
    size = image_size(batch.feeds)
    assert size is not None
    return head.lines(outputs, size, len(batch))[: len(batch) if batch.fed_rows else None]


class DetectionAccumulator:
    def __init__(self, head: Head, layouts: Sequence[OutputLayout]) -> None:
        self._head, self._names = head, [layout.name for layout in layouts]
        self._rows: list[int] = []
        self._tallies: list[Array] = []
        self._sums: list[d.Sums] = []
        """For each image: those of its scores, then of each extra."""
        self._smooth: list[Array] = []
        self.misshapen: list[int] = []

    def add(self, batch: Batch, expected: Sequence[Array], actual: Sequence[Array]) -> None:
        head, rows = self._head, batch.rows.tolist()
        self._rows += rows
        tallies, sums = np.zeros((len(rows), 4)), np.zeros((len(rows), 1 + len(head.extras), d.COLUMNS))
        if self._fits(expected, actual):
            images = zip(images_of(head, expected, batch), images_of(head, actual, batch), strict=True)
            for at, (want, got) in enumerate(images):
                with np.errstate(all="ignore"):
                    tally, summed = self._compare(want, got)
                tallies[at % len(rows)] += tally
                sums[at % len(rows)] += summed
        else:
            self.misshapen += rows
        self._tallies += list(tallies)
        self._sums += list(sums)

    def row_errors(self) -> NDArray[np.float64]:
        tallies = np.array(self._tallies)
        is_broken = np.isin(self._rows, self.misshapen) | (tallies[:, NOT_FINITE] > 0)
        return np.where(is_broken, np.inf, tallies[:, LOST] / np.maximum(tallies[:, WEIGHT], RUINED_BOXES))

    def deviations(self) -> list[Deviation]:
        head, tallies, sums = self._head, np.array(self._tallies), np.array(self._sums)
        total = tallies.sum(0)
        ruin = tallies[:, LOST] / np.maximum(RUINED_SHARE * tallies[:, WEIGHT], RUINED_BOXES)
        scores = _values(self._names[head.box.output], sums[:, 0])
        weight = max(total[WEIGHT], FEWEST_BOXES)
        is_close = sums[:, 0].any() and scores.noise < TIED_NOISE
        tie = min(tallies[:, LOST].max(), TIED_BOXES, TIED_SHARE * weight) if is_close else 0
        found = {
            "kind": "detections",
            "agreement": 1 - (total[LOST] - tie) / weight,
            "boxes": int(total[FOUND]),
            "smooth_noise": self._smooth_noise(),
            "not_finite_rows": tuple(np.compress(tallies[:, NOT_FINITE] > 0, self._rows).tolist()),
            "misshapen_rows": tuple(self.misshapen),
            "rarest_error": float(ruin.max()),
            "rarest_rows": (self._rows[ruin.argmax()],),
        }
        extras = [
            _values(self._names[columns.output], sums[:, at]).model_copy(
                update={"part": "extras", "place": _place(columns)}
            )
            for at, columns in enumerate(head.extras, 1)
        ]
        return [scores.model_copy(update=found), *extras]

    def _fits(self, expected: Sequence[Array], actual: Sequence[Array]) -> bool:
        """Only a list may have another length, and then the same in all its outputs."""
        head, lengths = self._head, set()
        for index in head.outputs:
            want, got = list(expected[index].shape), list(actual[index].shape)
            if len(want) != len(got) or expected[index].dtype.kind != actual[index].dtype.kind:
                return False
            if not head.is_dense and index != head.count:
                lengths.add(got[head.batched])
                got[head.batched] = want[head.batched]
            if want != got:
                return False
        return len(lengths) <= 1

    def _compare(self, want_lines: Boxes, got_lines: Boxes) -> tuple[Array, d.Sums]:
        head = self._head
        want, got = (head.detections(lines, FAINT * head.min_score) for lines in (want_lines, got_lines))
        # A box well below the cut shows that there is none, and that FP32 was only sure of all that it found.
        threshold = max(head.min_score, head.cut if (got.scores > head.cut - RAMP / 2).all() else 0)
        if head.length == len(want) > FEWEST_BOXES:
            # A list that is full ends at its weakest box.
            threshold = max(threshold, min(want.scores.min(), HIGHEST_CUT))
        ours, theirs = match(want, got)
        weights = [((boxes.scores - threshold) / RAMP).clip(0, 1) for boxes in (want, got)]
        paired = np.maximum(weights[0][ours], weights[1][theirs])
        weight = paired.sum() + np.delete(weights[0], ours).sum() + np.delete(weights[1], theirs).sum()
        first, second = want[ours], got[theirs]
        overlap = overlaps(first.corners, second.corners)
        credit = np.interp(overlap, [MIN_OVERLAP, FULL_OVERLAP], [0.1, 1]) * (first.classes == second.classes)
        sums = [d.value_sums(first.scores[paired > 0], second.scores[paired > 0], None, 1)]
        if head.is_dense:
            lines = want_lines.best(0, SMOOTH_LINES)
            first, second = want_lines[lines], got_lines[lines]
        self._smooth.append(_smooth_errors(first, second))
        same = (first.scores > threshold) & (head.is_dense or overlap >= FULL_OVERLAP - RAMP)
        first, second = first[same], second[same]
        sums += [_extra_sums(first, *each) for each in zip(head.extras, first.extras, second.extras, strict=True)]
        has_new_nan = any(each[0, d.NOT_FINITE] for each in sums)
        not_finite = has_new_nan or _not_finite(got_lines) > _not_finite(want_lines)
        tally = np.count_nonzero(want.scores > threshold), weight, max(weight - paired @ credit, 0), not_finite
        return np.array(tally), np.concatenate(sums)

    def _smooth_noise(self) -> float:
        errors, weights = np.concatenate([np.empty((2, 0)), *self._smooth], 1)
        kept = np.argsort(errors)[: math.ceil(len(errors) * (1 if self._head.is_dense else 1 - SWAPPED))]
        return noise_ratio(float(errors[kept] @ weights[kept]), weights[kept].sum())


def _smooth_errors(first: Boxes, second: Boxes) -> Array:
    """Each box's error and its weight. Unlike agreement, the error grows with the power of any small noise."""
    sides = np.tile(first.corners[:, 2:] - first.corners[:, :2], 2).clip(1)
    errors = CORNER_WEIGHT * np.square((second.corners - first.corners) / sides).mean(1)
    errors += SCORE_WEIGHT * np.square(second.scores - first.scores)
    return np.stack([np.fmin(errors, CORNER_WEIGHT), first.scores])


def _extra_sums(boxes: Boxes, columns: Columns, want: Array, got: Array) -> d.Sums:
    """A keypoint's error is set against half of its box's side. Its distance from the image's corner would hide it."""
    if columns.axis is not None:
        shift = np.diff(boxes.corners[:, columns.axis :: 2]) / 2 - want
        want, got = want + shift, got + shift
    return d.value_sums(want, got, None, 1)


def _place(columns: Columns) -> str:
    if columns.step > 1:
        return f"keypoints' {'confidence' if columns.axis is None else 'xy'[columns.axis]}"
    return f"columns from {columns.start} on, " * bool(columns.start) + "by box"


def _not_finite(lines: Boxes) -> int:
    """A box that nobody reads may overflow."""
    return int(np.count_nonzero(~np.isfinite(lines.scores) | np.isnan(lines.corners).any(1)))


def _values(output: str, sums: d.Sums) -> Deviation:
    total = sums.sum(0)
    noise, norms = noise_ratio(total[d.NOISE], total[d.SIGNAL]), math.sqrt(total[d.SIGNAL] * total[d.POWER])
    return Deviation(
        output=output,
        part=None,
        kind="values",
        noise=noise,
        worst_noise=noise,
        cosine=(total[d.SIGNAL] + total[d.POWER] - total[d.NOISE]) / 2 / norms if norms else 1,
        kl=0,
        sharpness=0,
        agreement=1,
        not_finite_rows=(),
        misshapen_rows=(),
    )
