"""How high a query's relevant passages rank: by a cross-encoder's scores, or by the cosines of embeddings."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np

from calibrant.arrays import Array
from calibrant.data.batch import Batch
from calibrant.data.dataset import Dataset
from calibrant.errors import InputError
from calibrant.evaluate.evidence import Evidence
from calibrant.evaluate.metrics.scorer import MetricChoice, MetricResult, OutputScorer
from calibrant.evaluate.metrics.similarity import unit_embedding


class Ranking(OutputScorer):
    """The mean over the queries that have a relevant passage. Queries are resampled whole."""

    @staticmethod
    def check(choice: MetricChoice, output: Evidence, dataset: Dataset) -> None:
        if not dataset.has_queries:
            raise InputError(f"The metric {choice.name} needs two columns of text: queries, and their passages.")
        if not dataset.paired and (output.width > 2 or None in output.shape[1:]):
            raise InputError(
                f"Output {output.name!r} is not one score a row, so the metric {choice.name} needs the texts "
                "embedded apart. Set reading.pairs=separate."
            )
        rows = [(batch.groups, batch.labels) for batch in dataset.batches(64)]
        queries, grades = (np.concatenate(parts).ravel() for parts in zip(*rows, strict=True))
        relevant = queries[grades > 0]
        # With nothing to rank a relevant passage above, any model would be perfect.
        has_rivals = np.isin(relevant, queries[grades <= 0]).any() or (dataset.paired and (grades > 0).all())
        if not has_rivals:
            raise InputError(
                f"The metric {choice.name} needs queries that have both relevant passages (a label above 0) and "
                "others (0), and the data has none. Add such passages, or choose another metric."
            )

    @abstractmethod
    def gain(self, ranked: Array, k: int) -> float:
        """Of one query, from its passages' relevance in the model's order."""

    def observe_row(self, share: Array, batch: Batch, row: int) -> Any:
        assert batch.groups is not None
        query, grade = batch.groups[row], max(batch.label(row).item(), 0)
        if batch.pairs is None:
            scores = share.ravel().astype(np.float64)
            return query, grade, scores[-1] - scores[:-1].sum(), batch.keys[row]
        return query, grade, unit_embedding(share), batch.keys[row]

    def result(self) -> MetricResult:
        base, other = (np.array([self._score(*query) for query in _queries(side)]) for side in self.observed)
        return self._from_resamples(lambda gains: float(gains.mean()), base, other, trials=len(base))

    def _score(self, scores: Array, grades: Array) -> float:
        # Ties count against the model, or one that gave every passage the same score would be perfect.
        return self.gain(grades[np.lexsort((grades, -scores))], self.choice.k or len(grades))


class ReciprocalRank(Ranking):
    def gain(self, ranked: Array, k: int) -> float:
        return float(((ranked[:k] > 0) / np.arange(1, len(ranked[:k]) + 1)).max())


class Ndcg(Ranking):
    """The gain is the label itself, as in trec_eval and BEIR."""

    def gain(self, ranked: Array, k: int) -> float:
        discounts = 1 / np.log2(np.arange(len(ranked[:k])) + 2)
        return float(ranked[:k] @ discounts / (np.sort(ranked)[::-1][:k] @ discounts))


def _queries(observed: list[Any]) -> Iterator[tuple[Array, Array]]:
    """The scores and the relevance of each query's distinct passages."""
    groups, grades, outputs, keys = map(np.array, zip(*observed, strict=True))
    # Where texts are embedded apart, a query's own row has its group's key.
    is_query = keys == groups
    _, distinct, places = np.unique(keys, return_index=True, return_inverse=True)
    # Where only relevant passages are given, those of the other queries are the rivals.
    corpus = np.unique(places[~is_query]) if outputs.ndim > 1 and grades.all() else None
    embeddings = None if corpus is None else outputs[distinct[corpus]]
    order = np.argsort(groups, kind="stable")
    for rows in np.split(order, np.unique(groups[order], return_index=True)[1][1:]):
        passages = rows[~is_query[rows]]
        candidates = np.unique(places[passages]) if corpus is None else corpus
        relevance = np.zeros(len(candidates))
        np.maximum.at(relevance, np.searchsorted(candidates, places[passages]), grades[passages])
        if relevance.any():
            own = outputs[distinct[candidates]] if embeddings is None else embeddings
            yield own if outputs.ndim == 1 else own @ outputs[rows[is_query[rows]][0]], relevance
