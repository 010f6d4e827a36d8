import math

import numpy as np
import pytest
from scipy.special import log_softmax, softmax
from support.gate import Trial, normal

from calibrant.evaluate.accumulator import decibels

VALUES = "g (float[N,8] x) => (float[N,8] y) { y = Identity(x) }"
LOGITS = "g (float[N,8] x) => (float[N,8] logits) { logits = Identity(x) }"
TOKENS = "g (int64[N,S] input_ids, int64[N,S] attention_mask) => (float[N,S,6] {0}) {{ {0} = Gather(t, input_ids) }}"
X = normal(40, 8)


def is_row(feeds, row):
    return (feeds["x"] == X[row]).all(1, keepdims=True)


def sentences(rows=20):
    lengths = 2 + np.arange(rows) % 7
    mask = (np.arange(8) < lengths[:, None]).astype(np.int64)
    return {"input_ids": np.random.default_rng(0).integers(1, 30, (rows, 8)) * mask, "attention_mask": mask}


def test_an_identical_model_has_no_budget_share(store):
    fidelity = Trial(store, VALUES, {"x": X}).fidelity()
    assert (fidelity.budget_share, fidelity.noise) == (0, 0)


@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_sqnr_at_any_magnitude(store, scale):
    fidelity = Trial(store, VALUES, {"x": X * np.float32(scale)}).fidelity(lambda y, _: y * np.float32(1.05))
    assert fidelity.noise == pytest.approx(0.05**2, rel=1e-3)
    assert fidelity.budget_share == pytest.approx(0.25, rel=1e-3)
    assert fidelity.deviations[0].cosine == pytest.approx(1)


def test_kl_matches_scipy_and_ignores_a_shift(store):
    (found,) = Trial(store, LOGITS, {"x": X}).fidelity(lambda y, _: y + 0.3 * np.sin(9 * y) + 50).deviations
    changed = X + 0.3 * np.sin(9 * X)
    assert found.kl == pytest.approx(
        (softmax(X, 1) * (log_softmax(X, 1) - log_softmax(changed, 1))).sum(1).mean(), 1e-3
    )
    assert found.agreement == pytest.approx((X.argmax(1) == changed.argmax(1)).mean())
    assert found.noise == pytest.approx((changed - X).var(1).sum() / X.var(1).sum(), 1e-3)


def test_probabilities_are_not_softmaxed_again(store):
    trial = Trial(store, VALUES.replace("Identity", "Softmax"), {"x": X})
    (found,) = trial.fidelity(lambda p, _: np.full_like(p, 1 / 8)).deviations
    assert found.kl == pytest.approx((softmax(X, 1) * (log_softmax(X, 1) + np.log(8))).sum(1).mean(), 1e-3)
    assert "kl" in trial.failures(lambda p, _: p * 2)
    assert "kl" in trial.failures(lambda p, _: p * 0)


def test_one_column_of_logits_cannot_pass_by_kl(store):
    trial = Trial(store, LOGITS.replace("8", "1"), {"x": X[:, :1]})
    assert "sqnr" in trial.failures(lambda y, _: -y)


@pytest.mark.parametrize("masked", [-np.inf, np.finfo(np.float32).min, -1e9])
def test_masked_classes_do_not_disturb_kl(store, masked):
    text = LOGITS.replace("Identity(x)", "Add(x, mask)")
    trial = Trial(store, text, {"x": X}, {"mask": np.array([masked] * 2 + [0] * 6, np.float32)})
    assert trial.fidelity().budget_share == 0
    assert trial.failures(lambda y, feeds: y + 0.01 * feeds["x"]) == set()
    assert "kl" in trial.failures(lambda y, feeds: y - 2 * feeds["x"])
    assert "kl" in trial.failures(lambda y, feeds: feeds["x"])


def test_a_few_ruined_rows_fail_though_the_mean_passes(store):
    trial = Trial(store, VALUES, {"x": X})
    assert trial.failures(lambda y, feeds: y + 0.55 * is_row(feeds, 7)) == {"worst_rows", "ruined_row"}


def test_a_quiet_row_is_no_failure(store):
    quiet = X * np.where(np.arange(40) < 4, 1e-6, 1)[:, None].astype(np.float32)
    assert Trial(store, VALUES, {"x": quiet}).failures(lambda y, _: y + 0.01) == set()


@pytest.mark.parametrize("text", [VALUES, LOGITS])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_one_new_nan_or_infinity_fails(store, text, bad):
    def damage(y, feeds):
        return np.where(is_row(feeds, 3) & (np.arange(8) == 2), np.float32(bad), y)

    fidelity = Trial(store, text, {"x": X}).fidelity(damage)
    assert fidelity.budget_share == math.inf
    assert fidelity.deviations[0].not_finite_rows == (3,)


def test_nans_that_fp32_has_too_are_left_out(store):
    trial = Trial(store, VALUES.replace("Identity", "Sqrt"), {"x": X})
    assert trial.fidelity(lambda y, _: y * np.float32(1.05)).noise == pytest.approx(0.05**2, rel=1e-3)


def test_integers_need_99_percent(store):
    text = "g (float[N,8] x) => (int64[N] y) { y = ArgMax<axis=1, keepdims=0>(x) }"
    trial = Trial(store, text, {"x": np.concatenate([X, normal(60, 8, seed=1)])})
    assert trial.failures(lambda y, feeds: y + is_row(feeds, 0)[:, 0]) == set()
    assert trial.failures(lambda y, feeds: y + (is_row(feeds, 0) | is_row(feeds, 1))[:, 0]) == {"agreement"}


def test_an_empty_mask_cannot_pass_for_that_of_a_small_object(store):
    text = "g (float[N,500] x) => (bool[N,500] y) { y = Greater(x, high) }"
    trial = Trial(store, text, {"x": normal(40, 500)}, {"high": np.float32([2.7])})
    assert trial.fidelity(lambda y, _: y & False).deviations[0].agreement > 0.99
    assert trial.failures(lambda y, _: y & False) == {"agreement"}
    assert trial.failures(lambda _, feeds: feeds["x"] > 2.72) == set()


@pytest.mark.parametrize(
    ("tail", "shape", "scores"),
    [
        ("y = Concat<axis=2>(boxes, scores)", "N,2,8", np.s_[..., 4:]),
        ("c = Concat<axis=2>(boxes, scores) y = Transpose<perm=[0,2,1]>(c)", "N,8,2", np.s_[:, 4:]),
        ("c = Concat<axis=1>(boxes, scores) y = Flatten(c)", "N,16", np.s_[:, 8:]),
        ("c = Concat<axis=2>(boxes, scores) i = Identity(c) y = Concat<axis=1>(i, c)", "N,4,8", np.s_[..., 4:]),
    ],
)
def test_boxes_cannot_hide_scores(store, tail, shape, scores):
    text = f"g (float[N,2,4] x) => (float[{shape}] y) {{ scores = Sigmoid(x) boxes = Mul(scores, side) {tail} }}"
    trial = Trial(store, text, {"x": X.reshape(40, 2, 4)}, {"side": np.float32([640])})

    def lose_scores(y, _):
        y[scores] = 0
        return y

    fidelity = trial.fidelity(lose_scores)
    assert {part.part: round(decibels(part.noise)) for part in fidelity.deviations} == {"boxes": 300, "scores": 0}
    assert fidelity.budget_share == pytest.approx(100)


@pytest.mark.parametrize("name", ["hidden", "logits"])
def test_padded_positions_do_not_count(store, name):
    trial = Trial(store, TOKENS.format(name), sentences(), {"t": 3 * normal(30, 6)})
    assert trial.layout.token_axis == 1
    assert trial.fidelity(lambda y, feeds: np.where(feeds["attention_mask"][..., None], y, np.nan)).budget_share == 0
    assert trial.fidelity(lambda y, _: y * np.where(np.arange(y.shape[1]) == 1, -1, 1)[:, None]).budget_share > 1


def test_an_embedding_as_wide_as_the_mask_is_judged_whole(store):
    text = """g (int64[N,8] input_ids, int64[N,8] attention_mask) => (float[N,8] y) {
        e = Gather(t, input_ids) y = ReduceSum<keepdims=0>(e, one) }"""
    trial = Trial(store, text, sentences(), {"t": normal(30, 8), "one": np.array([1])})
    assert trial.fidelity(lambda y, feeds: y * feeds["attention_mask"]).budget_share > 1


def test_filler_rows_of_a_fixed_batch_do_not_count(store):
    trial = Trial(store, VALUES.replace("N", "6"), {"x": X[:20]})

    def ruin_repeats(y, _):
        firsts = np.unique(y, axis=0, return_index=True)[1]
        return np.where(np.isin(np.arange(6), firsts)[:, None], y, np.nan)

    assert trial.fidelity(ruin_repeats).budget_share == 0


def test_rows_on_another_axis(store):
    trial = Trial(store, "g (float[N,8] x) => (float[8,N] y) { y = Transpose(x) }", {"x": X})
    fidelity = trial.fidelity(lambda y, feeds: np.where(is_row(feeds, 11).T, np.nan, y))
    assert fidelity.deviations[0].not_finite_rows == (11,)


def test_an_output_without_a_row_axis(store):
    trial = Trial(store, "g (float[N,8] x) => (float y) { y = ReduceL2<keepdims=0>(x) }", {"x": X})
    assert trial.fidelity(lambda y, _: y * 1.05).noise == pytest.approx(0.05**2, rel=1e-3)


@pytest.mark.parametrize("damage", [lambda y, _: y[:, :-1], lambda y, _: y[:1], lambda y, _: y.astype(np.int64)])
def test_another_shape_or_type_fails(store, damage):
    assert Trial(store, VALUES, {"x": X}).failures(damage) == {"shape"}


def test_detections_that_are_missing_count_as_wrong(store):
    text = "g (float[1,8] x) => (float[K] y) { keep = Greater(x, zero) k = Squeeze(keep) y = Compress(x, k) }"
    trial = Trial(store, text, {"x": X}, {"zero": np.float32([0])})
    assert trial.layout.data_dependent
    assert trial.failures(lambda y, feeds: np.append(y, np.float32(0.01)) if is_row(feeds, 0).any() else y) == set()
    assert "sqnr" in trial.failures(lambda y, _: y[:-1])
    assert "sqnr" in trial.failures(lambda y, _: y[:0])


def test_a_limit_takes_the_same_few_rows(store):
    trial, seen = Trial(store, VALUES, {"x": X}), []
    for _ in range(2):
        trial.fidelity(lambda y, _: seen.append(y) or y, limit=16)
    assert len(seen) == 4
    np.testing.assert_array_equal(np.concatenate(seen[:2]), np.concatenate(seen[2:]))


def test_large_outputs_are_measured_on_fewer_rows_and_say_so(store):
    text = "g (float[N,8] x) => (float[N,?] y) { y = Tile(x, times) }"
    trial = Trial(store, text, {"x": X}, {"times": np.array([1, 4096])}, outputs={"disk_limit_mb": 1})
    accuracy = trial.accuracy()
    assert accuracy.rows == 16
    assert "16 of 40 rows" in accuracy.notes[0]


def test_centred_sqnr_sees_through_a_shared_offset(store):
    trial = Trial(store, VALUES.replace("Identity(x)", "Add(x, b)"), {"x": X}, {"b": np.float32([100])})
    accuracy = trial.accuracy(b=np.float32([101]))
    assert decibels(accuracy.deviations[0].noise) == pytest.approx(40, abs=0.1)
    assert accuracy.centred_noise["y"] == pytest.approx(1 / X.var(0).mean(), rel=1e-3)


def test_the_rows_that_changed_most_come_first(store):
    trial = Trial(store, VALUES.replace("Identity(x)", "Min(x, top)"), {"x": X}, {"top": np.float32([9])})
    clipped = np.square(np.maximum(X - 1, 0)).sum(1)
    assert trial.accuracy(top=np.float32([1])).changed_rows == tuple(np.argsort(-clipped)[:5])


@pytest.mark.parametrize("text", [LOGITS, VALUES.replace("Identity", "Softmax")])
def test_flat_scores_cannot_pass_a_model_that_answers_nothing(store, text):
    trial = Trial(store, text, {"x": 0.1 * X})

    def blank(y, _):
        return np.full_like(y, 1 / 8)

    assert trial.fidelity(blank).deviations[0].kl < trial.options.max_kl
    assert "kl" in trial.failures(blank)
    assert trial.failures(lambda y, _: 0.95 * y + 0.05 / 8) == set()


def test_a_language_models_offset_cannot_hide_its_errors(store):
    text = """g (int64[N,S] input_ids, int64[N,S] attention_mask) => (float[N,S,30] y) {
        e = Gather(t, input_ids) p = MatMul(e, head) y = Add(p, offset) }"""
    trial = Trial(store, text, sentences(), {"t": normal(30, 6), "head": normal(6, 30), "offset": np.float32([-100])})
    assert "kl" in trial.failures(lambda y, _: y[..., ::-1])
    assert trial.failures(lambda y, _: y + 50) == set()


def test_a_vocabulary_of_logits_is_compared_in_pieces(store):
    logits = 3 * normal(16, 7, 40_000) - 80
    trial = Trial(store, LOGITS.replace("8", "7,40000"), {"x": logits}, outputs={"batch_size": 3})
    (found,) = trial.fidelity(lambda y, _: y + 0.2 * np.sin(9 * y)).deviations
    want, got = (log_softmax(side.astype(float), 2) for side in (logits, logits + 0.2 * np.sin(9 * logits)))
    assert found.kl == pytest.approx((np.exp(want) * (want - got)).sum(2).mean(), 1e-3)
    assert found.noise == pytest.approx((want - got).var(2).sum() / want.var(2).sum(), 1e-3)
    assert found.sharpness == pytest.approx(np.log(40_000) + (np.exp(want) * want).sum(2).mean(), 1e-3)


def test_a_good_output_cannot_hide_a_bad_one(store):
    text = "g (float[N,8] x) => (float[N,8] small, float[N,8] large) { small = Sigmoid(x) large = Mul(x, side) }"
    trial = Trial(store, text, {"x": X}, {"side": np.float32([1e6])})
    assert trial.failures(lambda y, _: 0 * y) == {"sqnr", "worst_rows", "ruined_row"}


def test_noise_where_fp32_gives_only_zeros_fails(store):
    trial = Trial(store, VALUES.replace("Identity", "Relu"), {"x": -np.abs(X)})
    assert trial.fidelity().budget_share == 0
    assert "sqnr" in trial.failures(lambda y, _: y + 1e-3)


@pytest.mark.parametrize("text", [VALUES, LOGITS])
def test_answers_to_other_rows_fail(store, text):
    assert Trial(store, text, {"x": X}).fidelity(lambda y, _: np.roll(y, 1, 0)).budget_share > 10


def test_a_model_that_is_wrong_only_on_padded_rows_fails(store):
    trial = Trial(store, TOKENS.format("hidden"), sentences(), {"t": normal(30, 6)})
    assert trial.fidelity(lambda y, feeds: y * feeds["attention_mask"].all(1)[:, None, None]).budget_share > 10
