"""The perplexity of each token given those before it."""

import math
from typing import Any

import numpy as np

from calibrant.arrays import Array
from calibrant.data.batch import Batch
from calibrant.data.dataset import Dataset
from calibrant.errors import InputError
from calibrant.evaluate.evidence import Evidence
from calibrant.evaluate.metrics.classification import has_token_scores
from calibrant.evaluate.metrics.scorer import MetricChoice, MetricResult, OutputScorer, ratio_of_sums
from calibrant.evaluate.outputs import as_table
from calibrant.evaluate.row_sums import PIECE, PROBABILITY_FLOOR

# The logarithm of perplexity rises by the KL divergence on average, but by half as much again on some texts.
KL_SHARE = 0.7


class Perplexity(OutputScorer):
    higher_is_better = False
    reads_classes = True
    can_read = staticmethod(has_token_scores)

    @staticmethod
    def check(choice: MetricChoice, output: Evidence, dataset: Dataset) -> None:
        if dataset.token_ids is None:
            raise InputError("The metric perplexity needs an input of token ids, such as input_ids. Choose another.")

    @staticmethod
    def max_kl(loss: float) -> float:
        return KL_SHARE * math.log1p(loss)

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
        loss = _next_token_loss(scores, tokens, probabilities=self.layout.kind == "probabilities")
        return loss, max(len(tokens) - 1, 0)

    def result(self) -> MetricResult:
        return self._from_resamples(lambda table: float(np.exp(min(ratio_of_sums(table), 700))), *self._tables())


def _next_token_loss(scores: Array, tokens: Array, *, probabilities: bool) -> float:
    """The summed negative log-likelihood of each token after the first, under the scores before it."""
    scores, following = scores[:-1], tokens[1:]
    picked = scores[np.arange(len(following)), following].astype(np.float64)
    if probabilities:
        return float(-np.log(np.maximum(picked, PROBABILITY_FLOOR)).sum())
    loss, step = -picked.sum(), max(1, PIECE // scores.shape[1])
    for start in range(0, len(scores), step):
        piece = scores[start : start + step].astype(np.float32, copy=False)
        best = piece.max(1, keepdims=True)
        loss += best.sum(dtype=np.float64) + np.log(np.exp(piece - best).sum(1), dtype=np.float64).sum()
    return float(loss)
