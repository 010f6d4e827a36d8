"""Accuracy, top-k and F1 of a class for each row, and accuracy of a class for each token."""

from functools import partial
from typing import Any

import numpy as np

from calibrant.arrays import Array
from calibrant.data.batch import Batch
from calibrant.data.dataset import Dataset
from calibrant.errors import InputError
from calibrant.evaluate.evidence import Evidence
from calibrant.evaluate.metrics.scorer import MetricChoice, MetricResult, OutputScorer, ratio_of_sums
from calibrant.evaluate.outputs import as_table


def has_token_scores(output: Evidence) -> bool:
    return output.is_float and len(output.shape) >= 3


class ClassScorer(OutputScorer):
    """Reads one list of scores a row, or the class itself. Rows with a negative label have none."""

    reads_classes = True

    @staticmethod
    def can_read(output: Evidence) -> bool:
        sizes = [size for axis, size in enumerate(output.shape) if axis != output.row_axis and size != 1]
        return len(sizes) <= output.is_float and None not in sizes

    def _predicted(self, scores: Array) -> int:
        """An integer output is the class itself, and one float is the score of class 1."""
        if scores.size > 1:
            return int(scores.argmax())
        return int(scores.item() > self.choice.threshold) if scores.dtype.kind == "f" else int(scores.item())


class TopK(ClassScorer):
    @staticmethod
    def check(choice: MetricChoice, output: Evidence, dataset: Dataset) -> None:
        if choice.k and choice.k >= output.width:
            raise InputError(f"The metric {choice.name} needs scores of more than {choice.k} classes. Use accuracy.")

    def observe_row(self, share: Array, batch: Batch, row: int) -> Any:
        label, k = int(batch.label(row).item()), self.choice.k
        if label < 0:
            return 0, 0
        return is_among_best(share.ravel(), label, k) if k else self._predicted(share) == label, 1

    def result(self) -> MetricResult:
        return self._from_hits(*self._tables())


class F1(ClassScorer):
    def observe_row(self, share: Array, batch: Batch, row: int) -> Any:
        return self._predicted(share), batch.label(row).item()

    def result(self) -> MetricResult:
        base, other = (table[table[:, 1] >= 0] for table in self._tables())
        score = partial(_f1, binary=max(base.max(), other.max()) <= 1)
        return self._from_resamples(score, base, other, trials=len(base))


class TokenAccuracy(OutputScorer):
    """Over all labelled positions. Rows are resampled whole, as the tokens of a row err together."""

    reads_classes = True
    can_read = staticmethod(has_token_scores)

    def observe_row(self, share: Array, batch: Batch, row: int) -> Any:
        predicted, labels = as_table(share).argmax(1), batch.label(row).ravel()
        if batch.mask is not None and len(labels) == batch.mask.shape[1] != len(predicted):
            labels = labels[batch.mask[row]]
        if len(labels) != len(predicted):
            raise InputError(
                f"Row {batch.rows[row]} has {len(labels)} labels, but output {self.layout.name!r} has "
                f"{len(predicted)} positions. token_accuracy needs one label for each; -100 leaves one out."
            )
        return np.count_nonzero(predicted == labels), np.count_nonzero(labels >= 0)

    def result(self) -> MetricResult:
        base, other = self._tables()
        return self._from_resamples(ratio_of_sums, base, other, trials=base[:, 1].sum())


def is_among_best(scores: Array, index: int, k: int) -> bool:
    """Ties count against the model, or one that gave every class the same score would be perfect."""
    return bool(1 <= np.count_nonzero(scores >= scores[index]) <= k)


def _f1(table: Array, *, binary: bool) -> float:
    """From predictions and labels: of class 1 when there are two classes, else the mean over the classes seen."""
    classes, numbered = np.unique(table, return_inverse=True)
    predicted, labels = numbered.reshape(table.shape).T
    hits = np.bincount(labels[predicted == labels], minlength=len(classes))
    scores = 2 * hits / np.bincount(numbered.ravel())
    return float(scores[classes == 1].sum() if binary else scores.mean())
