"""What a task metric implements, and what is stored of it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pkgutil import resolve_name
from typing import Any

import numpy as np

from calibrant.arrays import Array
from calibrant.config.metrics import find_metric
from calibrant.data.batch import Batch
from calibrant.data.dataset import Dataset
from calibrant.evaluate.evidence import Evidence
from calibrant.evaluate.metrics.intervals import Interval, bootstrap_interval, hit_interval, unseen_share
from calibrant.evaluate.outputs import OutputLayout
from calibrant.records import Record

Outputs = Sequence[Array]
# A loss of this many times the limit needs less proof: about 90% on one side, where the interval is of 95%.
GROSS, GROSS_REACH = 3, 0.65
# An interval narrower than this shows only that the rows hold no case of what could go wrong.
NO_SPREAD = 1e-4


class MetricChoice(Record):
    name: str
    output: str
    higher_is_better: bool
    confidence: float
    token_ids: str | None
    """The input that holds the tokens."""
    threshold: float
    """Where a single score turns from class 0 to class 1: a half for a probability, 0 for a logit."""

    @property
    def k(self) -> int | None:
        return find_metric(self.name)[2]

    @property
    def scorer(self) -> type[Scorer]:
        return scorer_of(self.name)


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
        is_gross = self.loss > GROSS * share > 0 and self.loss > GROSS_REACH * (self.loss - self.loss_low)
        return is_gross or (self.loss > share and self.loss_low > 0)


class Scorer(ABC):
    """Watches two models answer the same rows, then gives both scores and the interval between."""

    higher_is_better = True
    reads_classes = False
    """Whether its output holds class scores, which the gate then judges by their KL divergence."""
    reads_tags = False
    """Whether its output holds a score for each tag: logits are then judged through a sigmoid."""
    favours_base = False
    """Whether it takes the first model for the truth, and so cannot judge a challenger against a champion."""

    @staticmethod
    def can_read(output: Evidence) -> bool:
        return output.is_float

    @staticmethod  # noqa: B027 (most have nothing to check)
    def check(choice: MetricChoice, output: Evidence, dataset: Dataset) -> None:
        """Raises an `InputError` if it cannot be computed, for a reason other than the kind of labels."""

    @staticmethod
    def max_kl(loss: float) -> float:
        """The KL divergence that the search must stay below, if the metric is to lose no more than this share."""
        return math.inf

    def __init__(self, choice: MetricChoice, layouts: Sequence[OutputLayout]) -> None:
        self.choice, self.layouts = choice, layouts
        self.observed: tuple[list[Any], list[Any]] = ([], [])

    def check_base(self, answers: Iterator[tuple[Batch, list[Array]]]) -> None:  # noqa: B027 (most need not)
        """Raises an `InputError` if FP32's answers show that the labels are not what it predicts."""

    def add(self, batch: Batch, base: Outputs, other: Outputs) -> None:
        with np.errstate(all="ignore"):
            for observed, outputs in zip(self.observed, (base, other), strict=True):
                observed += self.observe(outputs, batch)

    @abstractmethod
    def observe(self, outputs: Outputs, batch: Batch) -> list[Any]:
        """What must be kept of each row."""

    @abstractmethod
    def result(self) -> MetricResult: ...

    def _whole(self, base: float) -> float:
        """What a loss is a share of."""
        return abs(base)

    def _conclude(self, base: float, other: float, gap: Interval, rows: int) -> MetricResult:
        """`gap` is the interval of base less other."""
        scale = (1 if self.choice.higher_is_better else -1) * (self._whole(base) or 1)
        # Adding 0 turns -0, which would be printed, into 0.
        loss = (base - other) / scale + 0
        low, high = sorted(bound / scale + 0 for bound in gap)
        if math.isnan(loss) or loss == math.inf:
            loss = low = high = math.inf
        elif high - low < NO_SPREAD:
            high += unseen_share(rows, self.choice.confidence)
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

    def _from_hits(self, base: Array, other: Array) -> MetricResult:
        """Each table holds a hit and whether the row counts."""
        first, second = (table[table[:, 1] > 0, 0] > 0 for table in (base, other))
        gap = hit_interval(first, second, self.choice.confidence)
        return self._conclude(ratio_of_sums(base), ratio_of_sums(other), gap, len(first))

    def _from_resamples(
        self, score: Callable[[Array], float], base: Array, other: Array, trials: float = math.inf
    ) -> MetricResult:
        """`trials` is the number of right-or-wrong answers behind a metric that counts them."""
        confidence, resamples = self.choice.confidence, min(1000, max(200, 2_000_000 // len(base)))
        low, high = bootstrap_interval(
            lambda drawn: score(base[drawn]) - score(other[drawn]), len(base), confidence, resamples
        )
        gap, unseen = score(base) - score(other), unseen_share(trials, confidence)
        low, high = (low, max(high, gap + unseen)) if self.choice.higher_is_better else (min(low, gap - unseen), high)
        return self._conclude(score(base), score(other), (low, high), len(base))


class OutputScorer(Scorer):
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

    def _tables(self) -> tuple[Array, Array]:
        return np.array(self.observed[0], np.float64), np.array(self.observed[1], np.float64)


def scorer_of(name: str) -> type[Scorer]:
    scorer: type[Scorer] = resolve_name(f"{__package__}.{find_metric(name)[1].scorer}")
    return scorer


def ratio_of_sums(table: Array) -> float:
    return float(table[:, 0].sum() / max(table[:, 1].sum(), 1))
