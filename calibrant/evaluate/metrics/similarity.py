"""Whether scores and embeddings keep their order: Spearman's correlation, and recall of nearest neighbours."""

from typing import Any

import numpy as np

from calibrant.arrays import Array
from calibrant.data.batch import Batch
from calibrant.data.dataset import Dataset
from calibrant.errors import InputError
from calibrant.evaluate.evidence import Evidence
from calibrant.evaluate.metrics.classification import is_among_best
from calibrant.evaluate.metrics.scorer import MetricChoice, MetricResult, OutputScorer

MOST_QUERIES = 2048


class Spearman(OutputScorer):
    """Of the labels with a model's one score a row, or with the cosines of each pair's embeddings."""

    @staticmethod
    def check(choice: MetricChoice, output: Evidence, dataset: Dataset) -> None:
        if output.width > 1 and not dataset.paired:
            raise InputError(
                f"Output {output.name!r} is not one score a row, so the metric spearman needs pairs to embed: "
                "give the data two text columns and a label."
            )

    def observe_row(self, share: Array, batch: Batch, row: int) -> Any:
        output = share.ravel() if share.size == 1 else unit_embedding(share)
        return output, batch.label(row).item(), -1 if batch.pairs is None else batch.pairs[row]

    def result(self) -> MetricResult:
        return self._from_resamples(spearman, self._table(self.observed[0]), self._table(self.observed[1]))

    def _table(self, observed: list[Any]) -> Array:
        outputs, labels, pairs = map(np.array, zip(*observed, strict=True))
        if outputs.shape[1] == 1:
            return np.column_stack([outputs, labels]).astype(np.float64)
        return pair_similarities(pairs, outputs, labels)


class Recall(OutputScorer):
    """The share of rows whose nearest neighbour under the base model is among their k nearest."""

    favours_base = True

    def observe_row(self, share: Array, batch: Batch, row: int) -> Any:
        return unit_embedding(share)

    def result(self) -> MetricResult:
        base, other = map(np.array, self.observed)
        # Among few rows, a large k would be met by chance.
        k = min(self.choice.k or 1, max(1, len(base) // 10))
        return self._from_hits(neighbour_hits(base, base, k), neighbour_hits(base, other, k))


def spearman(table: Array) -> float:
    """0 where a column is constant. NaN ranks last, so that one bad row does not void the score."""
    from scipy.stats import spearmanr  # Slow to import.

    table = np.where(np.isnan(table), np.inf, table)
    return 0.0 if (table == table[0]).all(0).any() else float(spearmanr(table).statistic)


def unit_embedding(share: Array) -> Array:
    """A row's output as a vector of length 1. One with a vector per token is pooled by their mean."""
    pooled = share.reshape(-1, share.shape[-1]).mean(0, np.float64) if share.ndim == 3 else share.astype(np.float64)
    unit: Array = (pooled.ravel() / (np.linalg.norm(pooled) or 1)).astype(np.float32)
    return unit


def pair_similarities(pairs: Array, embeddings: Array, labels: Array) -> Array:
    """The cosine and label of each pair. Exactly two rows have each id in `pairs`."""
    first, second = np.argsort(pairs, kind="stable").reshape(-1, 2).T
    return np.column_stack([np.einsum("ij,ij->i", embeddings[first], embeddings[second]), labels[first]])


def neighbour_hits(truth: Array, embeddings: Array, k: int) -> Array:
    """For each query row, whether its nearest neighbour by `truth` is among its k nearest by `embeddings`."""
    queries = np.arange(0, len(truth), -(-len(truth) // MOST_QUERIES))
    hits = []
    for block in np.array_split(queries, -(-len(queries) // 64)):
        wanted, found = (side[block] @ side.T for side in (truth, embeddings))
        wanted[np.arange(len(block)), block] = found[np.arange(len(block)), block] = -np.inf
        hits += [is_among_best(scores, nearest, k) for scores, nearest in zip(found, wanted.argmax(1), strict=True)]
    return np.column_stack([hits, np.ones(len(hits))])
