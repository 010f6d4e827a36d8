"""Task metrics: each watches two models answer the same rows, then gives both scores and the interval between."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from calibrant.arrays import Array
from calibrant.data.batch import Batch
from calibrant.errors import InputError
from calibrant.evaluate.metrics import scoring
from calibrant.evaluate.metrics.intervals import Interval, bootstrap_interval, hit_interval, unseen_share
from calibrant.evaluate.metrics.scoring import Table
from calibrant.evaluate.metrics.selection import MetricChoice
from calibrant.evaluate.outputs import OutputLayout, as_table
from calibrant.records import Record

Outputs = Sequence[Array]


class MetricResult(Record):
    name: str
    higher_is_better: bool
    base: float
    other: float
    loss: float
    """How much worse `other` is, as a share of `base`. Negative when it is better."""
    loss_low: float
    loss_high: float
    confidence: float
    rows: int

    def loses_more_than(self, share: float) -> bool:
        """Whether the loss is above the share, and is not chance."""
        return self.loss > share and self.loss_low > 0


class Metric(ABC):
    def __init__(self, choice: MetricChoice, layouts: Sequence[OutputLayout]) -> None:
        self.choice, self.layouts = choice, layouts
        self.observed: tuple[list[Any], list[Any]] = ([], [])

    def add(self, batch: Batch, base: Outputs, other: Outputs) -> None:
        with np.errstate(all="ignore"):
            for observed, outputs in zip(self.observed, (base, other), strict=True):
                observed += self.observe(outputs, batch)

    @abstractmethod
    def observe(self, outputs: Outputs, batch: Batch) -> list[Any]:
        """What must be kept of each row."""

    @abstractmethod
    def result(self) -> MetricResult: ...

    def _conclude(self, base: float, other: float, gap: Interval, rows: int) -> MetricResult:
        """`gap` is the interval of base less other."""
        scale = (1 if self.choice.higher_is_better else -1) * (abs(base) or 1)
        loss = (base - other) / scale
        low, high = sorted(bound / scale for bound in gap)
        if math.isnan(loss) or loss == math.inf:
            loss = low = high = math.inf
        return MetricResult(
            name=self.choice.name,
            higher_is_better=self.choice.higher_is_better,
            base=base,
            other=other,
            loss=loss,
            loss_low=min(low, loss),
            loss_high=max(high, loss),
            confidence=self.choice.confidence,
            rows=rows,
        )

    def _from_hits(self, base: Table, other: Table) -> MetricResult:
        """Each table holds a hit and whether the row counts."""
        first, second = (table[table[:, 1] > 0, 0] > 0 for table in (base, other))
        gap = hit_interval(first, second, self.choice.confidence)
        return self._conclude(scoring.ratio_of_sums(base), scoring.ratio_of_sums(other), gap, len(first))

    def _from_resamples(
        self, score: Callable[[Table], float], base: Table, other: Table, trials: float = math.inf
    ) -> MetricResult:
        """`trials` is the number of right-or-wrong answers behind a metric that counts them."""
        confidence, resamples = self.choice.confidence, min(1000, max(200, 2_000_000 // len(base)))
        low, high = bootstrap_interval(
            lambda drawn: score(base[drawn]) - score(other[drawn]), len(base), confidence, resamples
        )
        high = max(high, score(base) - score(other) + unseen_share(trials, confidence))
        return self._conclude(score(base), score(other), (low, high), len(base))


class BuiltIn(Metric):
    """A metric of one output, which keeps a few numbers of each row."""

    def __init__(self, choice: MetricChoice, layouts: Sequence[OutputLayout]) -> None:
        super().__init__(choice, layouts)
        self.index = [layout.name for layout in layouts].index(choice.output)
        self.layout = layouts[self.index]

    def observe(self, outputs: Outputs, batch: Batch) -> list[Any]:
        shares = self.layout.rows_of(outputs[self.index], batch)
        return [self.observe_row(share, batch, row) for row, share in enumerate(shares)]

    @abstractmethod
    def observe_row(self, share: Array, batch: Batch, row: int) -> Any: ...

    def _tables(self) -> tuple[Table, Table]:
        return np.array(self.observed[0], np.float64), np.array(self.observed[1], np.float64)


class TopK(BuiltIn):
    """Top-1 or top-k. Rows with a negative label have none."""

    def observe_row(self, share: Array, batch: Batch, row: int) -> Any:
        label, k = int(_label(batch, row).item()), int(self.choice.name.removeprefix("top").replace("accuracy", "1"))
        if label < 0:
            return 0, 0
        if k == 1 or share.size == 1:
            return scoring.predicted_class(share, self.choice.threshold) == label, 1
        return scoring.is_among_best(share.ravel(), label, k), 1

    def result(self) -> MetricResult:
        return self._from_hits(*self._tables())


class F1(BuiltIn):
    def observe_row(self, share: Array, batch: Batch, row: int) -> Any:
        return scoring.predicted_class(share, self.choice.threshold), _label(batch, row).item()

    def result(self) -> MetricResult:
        base, other = (table[table[:, 1] >= 0] for table in self._tables())
        score = partial(scoring.f1, binary=max(base.max(), other.max()) <= 1)
        return self._from_resamples(score, base, other, trials=len(base))


class TokenAccuracy(BuiltIn):
    """Over all labelled positions. Rows are resampled whole, as the tokens of a row err together."""

    def observe_row(self, share: Array, batch: Batch, row: int) -> Any:
        predicted, labels = as_table(share).argmax(1), _label(batch, row).ravel()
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
        return self._from_resamples(scoring.ratio_of_sums, base, other, trials=base[:, 1].sum())


class Perplexity(BuiltIn):
    """Of each token given those before it."""

    def observe_row(self, share: Array, batch: Batch, row: int) -> Any:
        assert self.choice.token_ids is not None
        scores, tokens = as_table(share), batch.feeds[self.choice.token_ids][row]
        if batch.mask is not None:
            tokens = tokens[batch.mask[row]]
        if len(scores) != len(tokens) or tokens.max(initial=0) >= scores.shape[1]:
            raise InputError(
                f"The metric perplexity needs scores over the vocabulary for every token, but for {len(tokens)} "
                f"tokens output {self.layout.name!r} has shape {list(scores.shape)}. Choose another metric."
            )
        loss = scoring.next_token_loss(scores, tokens, probabilities=self.layout.kind == "probabilities")
        return loss, max(len(tokens) - 1, 0)

    def result(self) -> MetricResult:
        return self._from_resamples(scoring.perplexity, *self._tables())


class Spearman(BuiltIn):
    """Of the labels with a model's one score a row, or with the cosines of each pair's embeddings."""

    def observe_row(self, share: Array, batch: Batch, row: int) -> Any:
        output = share.ravel() if share.size == 1 else scoring.unit_embedding(share)
        return output, _label(batch, row).item(), -1 if batch.pairs is None else batch.pairs[row]

    def result(self) -> MetricResult:
        base, other = map(self._table, self.observed)
        return self._from_resamples(scoring.spearman, base, other)

    def _table(self, observed: list[Any]) -> Table:
        outputs, labels, pairs = map(np.array, zip(*observed, strict=True))
        if outputs.shape[1] == 1:
            return np.column_stack([outputs, labels]).astype(np.float64)
        return scoring.pair_similarities(pairs, outputs, labels)


class NeighbourRecall(BuiltIn):
    """The share of rows whose nearest neighbour under the base model is among their k nearest."""

    def observe_row(self, share: Array, batch: Batch, row: int) -> Any:
        return scoring.unit_embedding(share)

    def result(self) -> MetricResult:
        base, other = map(np.array, self.observed)
        # Among few rows, a large k would be met by chance.
        k = min(int(self.choice.name.removeprefix("recall")), max(1, len(base) // 10))
        return self._from_hits(scoring.neighbour_hits(base, base, k), scoring.neighbour_hits(base, other, k))


def _label(batch: Batch, row: int) -> Array:
    assert batch.labels is not None
    return np.asarray(batch.labels[row])
