import numpy as np
import pytest
from scipy.special import expit, rel_entr
from support.gate import Trial, normal

from calibrant.errors import InputError
from calibrant.evaluate.outputs import place_of


def identity(name, width):
    return f"g (float[N,{width}] x) => (float[N,{width}] {name}) {{ {name} = Identity(x) }}"


def confident(rows, classes):
    return normal(rows, classes) + 12 * np.eye(classes, dtype=np.float32)[np.arange(rows) % classes]


def on_row(x, row, damage):
    return lambda y, feeds: np.where((feeds["x"] == x[row]).all(1, keepdims=True), damage(y), y)


@pytest.mark.parametrize(("name", "width"), [("logits", 2), ("logits", 10), ("y", 10)])
@pytest.mark.parametrize("ruin", [np.zeros_like, lambda y: np.roll(y, 1, 1)])
def test_one_ruined_row_in_400_fails(store, name, width, ruin):
    x = confident(400, width)
    trial = Trial(store, identity(name, width), {"x": x})
    assert "ruined_row" in trial.failures(on_row(x, 123, ruin))
    assert trial.fidelity(on_row(x, 123, ruin)).deviations[0].rarest_rows == (123,)
    assert trial.failures(lambda y, _: y + 0.2 * np.sin(99 * y)) == set()


def test_a_loud_row_is_not_a_ruined_one(store):
    x = normal(400, 8) * np.where(np.arange(400) == 5, 100, 1)[:, None].astype(np.float32)
    assert Trial(store, identity("y", 8), {"x": x}).failures(lambda y, _: 1.05 * y) == set()


@pytest.mark.parametrize(
    ("columns", "kinds", "failure"),
    [({}, {}, "sigmoid_kl"), ({"label": np.arange(40) % 6}, {}, "sigmoid_kl"), ({}, {"logits": "sigmoid"}, "kl")],
)
def test_a_shift_of_logits_that_may_go_through_a_sigmoid_fails(store, columns, kinds, failure):
    trial = Trial(store, identity("logits", 6), {"x": 3 * normal(40, 6)} | columns, outputs={"kinds": kinds})
    assert failure in trial.failures(lambda y, _: y - 20)
    assert trial.failures(lambda y, _: y - 0.05) == set()


def test_a_shift_is_no_error_under_a_softmax(store):
    trial = Trial(store, identity("logits", 6), {"x": normal(40, 6)}, outputs={"kinds": {"logits": "scores"}})
    assert trial.failures(lambda y, _: y - 20) == set()


def test_the_divergence_of_sigmoids_is_per_label(store):
    x = 3 * normal(40, 6) - 3
    trial = Trial(store, identity("y", 6), {"x": x}, outputs={"kinds": {"y": "sigmoid"}})
    (found,) = trial.fidelity(lambda y, _: y + 0.5).deviations
    p, q = expit(x.astype(float)), expit(x + 0.5)
    divergence = (rel_entr(p, q) + rel_entr(1 - p, 1 - q)).sum(1) / np.maximum(p.sum(1), 1)
    assert found.kl == pytest.approx(divergence.mean(), 1e-3)
    assert found.agreement == pytest.approx(((p > 0.5) == (q > 0.5)).all(1).mean())


def test_many_absent_tags_cannot_hide_the_loss_of_the_present_one(store):
    trial = Trial(store, identity("y", 5000), {"x": confident(16, 5000) - 11}, outputs={"kinds": {"y": "sigmoid"}})
    assert "kl" in trial.failures(lambda y, _: y - 2)


def test_probabilities_are_not_put_through_a_sigmoid_again(store):
    with pytest.raises(InputError, match="not logits"):
        Trial(store, identity("y", 6), {"x": expit(normal(16, 6))}, outputs={"kinds": {"y": "sigmoid"}})


@pytest.mark.parametrize(
    ("index", "place"),
    [
        (np.s_[..., 4:], "columns 4 to 7"),
        (np.s_[:, :3, 4], "column 4, columns 0 to 2 of axis 1"),
        (np.s_[..., 1::2], "some of columns 1 to 7"),
        (np.s_[:0], None),
    ],
)
def test_the_place_of_a_part(index, place):
    part = np.zeros((2, 5, 8), bool)
    part[index] = True
    assert place_of(part) == place


def test_a_part_is_named_by_its_columns(store):
    text = "g (float[N,4] x) => (float[N,8] y) { v1064 = Neg(x) y = Concat<axis=1>(x, v1064) }"
    titles = [part.title for part in Trial(store, text, {"x": normal(16, 4)}).fidelity().deviations]
    assert titles == ["y (columns 0 to 3)", "y (columns 4 to 7)"]
