import numpy as np
import pytest
from support.gate import Trial, normal
from support.metrics import BLURRED, LABELS, SENTENCES, TOKENS, W, X, classifier

from calibrant.gate.head_to_head import comparable_metric, compare_models


def test_champion_against_challenger(store):
    trial = classifier(store)

    def compare(champion):
        paths = {"champion": store.path(champion), "challenger": store.path(trial.with_weights(w=BLURRED))}
        return compare_models(store, **paths, reference=trial.reference, runtime="onnxruntime", options=trial.options)

    result = compare(trial.with_weights(w=1.01 * W))
    assert result.metric.base == pytest.approx(np.mean((X @ W).argmax(1) == LABELS))
    assert result.metric.loses_more_than(0.01)
    assert result.champion_budget_share < 1 < result.challenger_budget_share
    assert compare(trial.with_weights(w=W[:, :3])) is None
    assert compare(Trial(store, TOKENS, SENTENCES, {"w": normal(30, 30)}).source) is None


def test_a_metric_that_takes_the_champion_for_the_truth_is_not_used(store):
    assert comparable_metric(classifier(store, metric="recall3").stored) is None
