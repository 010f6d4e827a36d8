import numpy as np
import pytest
from scipy.stats import spearmanr
from support.gate import Trial, normal
from support.metrics import BLURRED, DENSE, W, X, classifier

from calibrant.errors import InputError
from calibrant.evaluate.metrics.similarity import pair_similarities, spearman


def test_spearman_of_a_cross_encoder(store):
    labels = np.round(X @ W[:, 0] + normal(200, seed=5), 1)
    trial = Trial(store, DENSE, {"x": X, "label": labels}, {"w": W[:, :1]}, metric="spearman")
    assert trial.accuracy().metric.base == pytest.approx(spearmanr(X @ W[:, 0], labels).statistic)


def test_pairs_are_matched_by_id_in_any_order():
    embeddings = np.float32([[1, 0], [0, 1], [0.6, 0.8], [0, 1]])
    table = pair_similarities(np.array([7, 3, 7, 3]), embeddings, np.array([2.0, 5, 2, 5]))
    np.testing.assert_allclose(table, [[1, 5], [0.6, 2]], rtol=1e-6)


def test_spearman_of_embeddings_needs_pairs(store):
    with pytest.raises(InputError, match="two text columns"):
        classifier(store, metric="spearman")


def test_spearman_shares_tied_ranks_and_is_never_nan():
    assert spearman(np.array([[1, 1], [1, 2], [np.nan, 3]])) == pytest.approx(0.75**0.5)
    assert spearman(np.array([[1.0, 1], [1, 2], [1, 3]])) == 0


def test_neighbour_recall(store):
    trial = Trial(store, DENSE, {"x": X}, {"w": W}, metric="recall@3")

    def similarities(weight):
        unit = X @ weight / np.linalg.norm(X @ weight, axis=1, keepdims=True)
        return unit @ unit.T - 9 * np.eye(200)

    found = (similarities(BLURRED).argsort(1)[:, -3:] == similarities(W).argmax(1)[:, None]).any(1)
    result = trial.accuracy(w=BLURRED).metric
    assert (result.base, result.other) == pytest.approx((1, found.mean()))
    assert trial.accuracy(w=0 * W).metric.other == 0
