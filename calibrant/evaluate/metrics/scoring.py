"""The arithmetic of the built-in metrics. An observation is the little that must be kept of one row."""

import numpy as np
from numpy.typing import NDArray

from calibrant.arrays import Array
from calibrant.evaluate.differences import PIECE, PROBABILITY_FLOOR

Table = NDArray[np.float64]
MOST_QUERIES = 2048


def predicted_class(scores: Array, threshold: float) -> int:
    """An integer output is the class itself, and one float is the score of class 1."""
    if scores.size > 1:
        return int(scores.argmax())
    return int(scores.item() > threshold) if scores.dtype.kind == "f" else int(scores.item())


def is_among_best(scores: Array, index: int, k: int) -> bool:
    """Ties count against the model, or one that gave every class the same score would be perfect."""
    return bool(1 <= np.count_nonzero(scores >= scores[index]) <= k)


def next_token_loss(scores: Array, tokens: Array, *, probabilities: bool) -> float:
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


def ratio_of_sums(table: Table) -> float:
    return float(table[:, 0].sum() / max(table[:, 1].sum(), 1))


def perplexity(table: Table) -> float:
    return float(np.exp(min(ratio_of_sums(table), 700)))


def f1(table: Table, *, binary: bool) -> float:
    """From predictions and labels: of class 1 when there are two classes, else the mean over the classes seen."""
    classes, numbered = np.unique(table, return_inverse=True)
    predicted, labels = numbered.reshape(table.shape).T
    hits = np.bincount(labels[predicted == labels], minlength=len(classes))
    scores = 2 * hits / np.bincount(numbered.ravel())
    return float(scores[classes == 1].sum() if binary else scores.mean())


def spearman(table: Table) -> float:
    first, second = (ranks - ranks.mean() for ranks in map(_ranks, table.T))
    spread = np.sqrt(np.sum(first**2) * np.sum(second**2))
    return float(np.sum(first * second) / spread) if spread else 0.0


def _ranks(values: Table) -> Table:
    """Tied values share their mean rank."""
    _, numbered, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks: Table = (counts.cumsum() - (counts - 1) / 2)[numbered]
    return ranks


def unit_embedding(share: Array) -> NDArray[np.float32]:
    """A row's output as a vector of length 1. One with a vector per token is pooled by their mean."""
    pooled = share.reshape(-1, share.shape[-1]).mean(0, np.float64) if share.ndim == 3 else share.astype(np.float64)
    unit: NDArray[np.float32] = (pooled.ravel() / (np.linalg.norm(pooled) or 1)).astype(np.float32)
    return unit


def pair_similarities(pairs: NDArray[np.int64], embeddings: NDArray[np.float32], labels: Table) -> Table:
    """The cosine and label of each pair. Exactly two rows have each id in `pairs`."""
    first, second = np.argsort(pairs, kind="stable").reshape(-1, 2).T
    return np.column_stack([np.einsum("ij,ij->i", embeddings[first], embeddings[second]), labels[first]])


def neighbour_hits(truth: NDArray[np.float32], embeddings: NDArray[np.float32], k: int) -> Table:
    """For each query row, whether its nearest neighbour by `truth` is among its k nearest by `embeddings`."""
    queries = np.arange(0, len(truth), -(-len(truth) // MOST_QUERIES))
    hits = []
    for block in np.array_split(queries, -(-len(queries) // 64)):
        wanted, found = (side[block] @ side.T for side in (truth, embeddings))
        wanted[np.arange(len(block)), block] = found[np.arange(len(block)), block] = -np.inf
        hits += [is_among_best(scores, nearest, k) for scores, nearest in zip(found, wanted.argmax(1), strict=True)]
    return np.column_stack([hits, np.ones(len(hits))])
