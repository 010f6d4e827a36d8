import numpy as np
import pytest
from support.gate import Trial, normal
from support.metrics import BLURRED, DENSE, IDS, LABELS, MASK, SENTENCES, TOKENS, W, X, classifier

from calibrant.errors import InputError


def macro_f1(predicted, labels):
    return np.mean(
        [2 * np.sum((predicted == c) & (labels == c)) / np.sum([predicted == c, labels == c]) for c in range(5)]
    )


@pytest.mark.parametrize(
    ("name", "score"),
    [
        ("auto", lambda scores: np.mean(scores.argmax(1) == LABELS)),
        ("top-2", lambda scores: np.mean((scores.argsort(1)[:, -2:] == LABELS[:, None]).any(1))),
        ("F1", lambda scores: macro_f1(scores.argmax(1), LABELS)),
    ],
)
def test_class_metrics(store, name, score):
    trial = classifier(store, metric=name)
    result = trial.accuracy(w=BLURRED).metric
    assert (result.base, result.other) == pytest.approx((score(X @ W), score(X @ BLURRED)))
    assert 0 < result.loss_low < result.loss < result.loss_high
    assert result.loses_more_than(0.01)
    assert trial.accuracy(w=BLURRED).metric == result


@pytest.mark.parametrize("name", ["accuracy", "f1"])
def test_few_rows_that_all_agree_prove_little(store, name):
    result = classifier(store, metric=name).accuracy().metric
    assert result.loss == 0
    assert result.loss_high > 0.01


def test_equal_scores_are_not_a_top_k_hit(store):
    assert classifier(store, metric="top3").accuracy(w=0 * W).metric.other == 0


def test_top_k_of_k_classes_is_refused(store):
    with pytest.raises(InputError, match="more than 5 classes"):
        classifier(store, metric="top5")


def test_binary_f1_of_one_logit(store):
    labels = (X[:, 0] > 0).astype(int)
    result = Trial(store, DENSE, {"x": X, "label": labels}, {"w": W[:, :1]}, metric="f1").accuracy().metric
    predicted = X @ W[:, 0] > 0
    assert result.base == pytest.approx(2 * (predicted & labels).sum() / (predicted.sum() + labels.sum()))


def test_unlabelled_rows_are_left_out(store):
    labels = np.where(np.arange(200) < 50, LABELS, -1)
    result = Trial(store, DENSE, {"x": X, "label": labels}, {"w": W}).accuracy().metric
    assert (result.rows, result.base) == (50, pytest.approx(np.mean((X @ W).argmax(1)[:50] == LABELS[:50])))


def test_token_accuracy(store):
    table = normal(30, 30)
    labels = np.where(MASK & (np.arange(8) > 0), np.where(IDS % 3, table[IDS].argmax(2), 0), -100)
    trial = Trial(store, TOKENS, SENTENCES | {"label": labels}, {"w": table}, metric="token_accuracy")
    assert trial.layout.kind == "logits"
    assert trial.accuracy().metric.base == pytest.approx((table[IDS].argmax(2) == labels)[labels >= 0].mean())
