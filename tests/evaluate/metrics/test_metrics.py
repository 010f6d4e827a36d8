import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError
from scipy.special import log_softmax
from scipy.stats import spearmanr
from support.gate import Trial, normal

from calibrant.config.gate import MetricOptions
from calibrant.errors import InputError
from calibrant.evaluate.metrics import scoring
from calibrant.evaluate.metrics.intervals import hit_interval
from calibrant.evaluate.metrics.table import metric_source
from calibrant.gate.head_to_head import compare_models

DENSE = "g (float[N,8] x) => (float[N,C] y) { y = MatMul(x, w) }"
TOKENS = "g (int64[N,S] input_ids, int64[N,S] attention_mask) => (float[N,S,30] y) { y = Gather(w, input_ids) }"
X, W = normal(200, 8), normal(8, 5, seed=1)
BLURRED = W + 0.6 * normal(8, 5, seed=2)
LABELS = (X @ W + normal(200, 5, seed=3)).argmax(1)
MASK = np.arange(8) < 2 + np.arange(40)[:, None] % 7
IDS = np.random.default_rng(0).integers(1, 30, (40, 8)) * MASK
SENTENCES = {"input_ids": IDS, "attention_mask": MASK.astype(np.int64)}


def classifier(store, **settings):
    return Trial(store, DENSE, {"x": X, "label": LABELS}, {"w": W}, **settings)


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


def test_perplexity_is_of_the_next_real_token_and_lower_is_better(store):
    table = normal(30, 30)
    trial = Trial(store, TOKENS, SENTENCES, {"w": table}, metric="perplexity")
    result = trial.accuracy(w=3 * table).metric
    picked = np.take_along_axis(log_softmax(table[IDS], 2)[:, :-1], IDS[:, 1:, None], 2)[..., 0]
    assert result.base == pytest.approx(np.exp(-picked[MASK[:, 1:]].mean()), rel=1e-5)
    assert result.other > result.base
    assert result.loses_more_than(0.01)


def test_spearman_of_a_cross_encoder(store):
    labels = np.round(X @ W[:, 0] + normal(200, seed=5), 1)
    trial = Trial(store, DENSE, {"x": X, "label": labels}, {"w": W[:, :1]}, metric="spearman")
    assert trial.accuracy().metric.base == pytest.approx(spearmanr(X @ W[:, 0], labels).statistic)


def test_pairs_are_matched_by_id_in_any_order():
    embeddings = np.float32([[1, 0], [0, 1], [0.6, 0.8], [0, 1]])
    table = scoring.pair_similarities(np.array([7, 3, 7, 3]), embeddings, np.array([2.0, 5, 2, 5]))
    np.testing.assert_allclose(table, [[1, 5], [0.6, 2]], rtol=1e-6)


def test_spearman_of_embeddings_needs_pairs(store):
    with pytest.raises(InputError, match="two text columns"):
        classifier(store, metric="spearman")


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=3))
def test_spearman_with_ties_matches_scipy(rows):
    table = np.array([(0, 1), (1, 0), *rows], float)
    assert scoring.spearman(table) == pytest.approx(spearmanr(table).statistic, abs=1e-12)


def test_neighbour_recall(store):
    trial = Trial(store, DENSE, {"x": X}, {"w": W}, metric="recall@3")

    def similarities(weight):
        unit = X @ weight / np.linalg.norm(X @ weight, axis=1, keepdims=True)
        return unit @ unit.T - 9 * np.eye(200)

    found = (similarities(BLURRED).argsort(1)[:, -3:] == similarities(W).argmax(1)[:, None]).any(1)
    result = trial.accuracy(w=BLURRED).metric
    assert (result.base, result.other) == pytest.approx((1, found.mean()))
    assert trial.accuracy(w=0 * W).metric.other == 0


@pytest.mark.parametrize(("lost", "gained", "is_chance"), [(5, 0, True), (6, 0, False), (12, 8, True), (30, 8, False)])
def test_the_paired_test_agrees_with_the_exact_sign_test(lost, gained, is_chance):
    base = np.arange(300) >= gained
    other = np.arange(300) < 300 - lost
    assert (hit_interval(base, other, 0.95)[0] <= 0) == is_chance


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes a user's module, under a name that no other test has imported."""
    monkeypatch.chdir(tmp_path)

    def write(body):
        (tmp_path / f"{tmp_path.name}.py").write_text(f"def error(outputs, labels):\n    return {body}\n")
        return {"name": f"{tmp_path.name}:error", "direction": "lower"}

    return write


@pytest.mark.parametrize("reduction", ["", ".mean()"])
def test_a_custom_metric_per_row_or_whole(store, module, reduction):
    metric = module(f"(outputs['y'].argmax(1) != labels){reduction}")
    result = classifier(store, metric=metric).accuracy(w=BLURRED).metric
    errors = [np.mean((X @ weight).argmax(1) != LABELS) for weight in (W, BLURRED)]
    assert [result.base, result.other] == pytest.approx(errors)
    assert 0 < result.loss_low < result.loss == pytest.approx(errors[1] / errors[0] - 1)


def test_a_custom_metric_sees_ragged_rows_without_padding(store, module):
    metric = module("sum(len(row) for row in outputs['y'])")
    assert Trial(store, TOKENS, SENTENCES, {"w": normal(30, 30)}, metric=metric).accuracy().metric.base == MASK.sum()


@pytest.mark.parametrize(("body", "message"), [("outputs['z']", "KeyError"), ("outputs['y']", "one finite number")])
def test_a_broken_custom_metric_is_bad_input(store, module, body, message):
    with pytest.raises(InputError, match=message):
        classifier(store, metric=module(body)).accuracy()


def test_an_edit_to_a_custom_metric_changes_its_digest(module):
    assert metric_source(MetricOptions(**module("1"))) != metric_source(MetricOptions(**module("22")))


@pytest.mark.parametrize(("name", "message"), [("acuracy", "Choose from"), ("top0", "unknown"), ("a:b", "direction")])
def test_bad_metric_settings(name, message):
    with pytest.raises(ValidationError, match=message):
        MetricOptions(name=name)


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
