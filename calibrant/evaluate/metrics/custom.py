"""A user's own metric: `function(outputs, labels)` gives one score, or a score for each row."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calibrant.arrays import Array
from calibrant.config.gate import MetricOptions
from calibrant.data.batch import Batch
from calibrant.data.user_code import current_function
from calibrant.errors import InputError, explain
from calibrant.evaluate.metrics.intervals import bootstrap_interval
from calibrant.evaluate.metrics.scorer import MetricChoice, MetricResult, Outputs, Scorer
from calibrant.evaluate.outputs import OutputLayout

# The function is called twice for each, and may be slow.
RESAMPLES = 200


class CustomScorer(Scorer):
    """The only metric that keeps the outputs of all rows in memory: the function may need them together."""

    @staticmethod
    def can_read(output: object) -> bool:
        return True

    def __init__(self, choice: MetricChoice, layouts: Sequence[OutputLayout]) -> None:
        super().__init__(choice, layouts)
        self._function = current_function(choice.name)[0]
        self._labels: list[Array] = []

    def add(self, batch: Batch, base: Outputs, other: Outputs) -> None:
        super().add(batch, base, other)
        if batch.labels is not None:
            self._labels += [_without_padding(label, batch, row) for row, label in enumerate(batch.labels)]

    def observe(self, outputs: Outputs, batch: Batch) -> list[Any]:
        columns = (layout.plain_rows_of(output, batch) for layout, output in zip(self.layouts, outputs, strict=True))
        # Copies, as a view would keep its batch's file open.
        return [[share.copy() for share in row] for row in zip(*columns, strict=True)]

    def result(self) -> MetricResult:
        names, rows = [layout.name for layout in self.layouts], len(self.observed[0])
        base, other = (dict(zip(names, map(_stack, zip(*side, strict=True)), strict=True)) for side in self.observed)
        labels = _stack(self._labels) if self._labels else None

        def score(outputs: dict[str, Array], drawn: NDArray[np.int64]) -> Array:
            picked = {name: column[drawn] for name, column in outputs.items()}
            return np.asarray(self._function(picked, None if labels is None else labels[drawn]), np.float64)

        def difference(drawn: NDArray[np.int64]) -> float:
            try:
                return float(score(base, drawn) - score(other, drawn))
            except ValueError:  # How libraries say that a draw, such as one of a single class, has no score.
                return np.nan

        try:
            first, second = score(base, np.arange(rows)), score(other, np.arange(rows))
        except Exception as error:
            raise InputError(
                f"The metric {self.choice.name} failed: {explain(error)}. "
                "It is called as function(outputs, labels), with a dict of arrays by output name."
            ) from error
        if first.shape not in ((), (rows,)) or not np.isfinite(first).all():
            raise InputError(f"The metric {self.choice.name} must return one finite number, or one for each row.")
        with np.errstate(all="ignore"):
            if first.ndim:
                return self._from_resamples(lambda scores: float(scores.mean()), first, second)
            gap = bootstrap_interval(difference, rows, self.choice.confidence, RESAMPLES)
        return self._conclude(float(first), float(second), gap, rows)


def metric_source(options: MetricOptions) -> str:
    """A digest of a custom metric's code, so that an edit to it is not answered from the store."""
    return current_function(options.name)[1] if options.is_custom else ""


def _without_padding(label: Array, batch: Batch, row: int) -> Array:
    return label[batch.mask[row]] if batch.mask is not None and label.shape == batch.mask.shape[1:] else label


def _stack(rows: Sequence[Array]) -> Array:
    """Rows of different shapes make an array of arrays."""
    return np.stack(rows) if len({row.shape for row in rows}) == 1 else np.fromiter(rows, object, len(rows))
