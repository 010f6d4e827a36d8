import numpy as np
import pytest
from support.gate import Trial, normal
from support.metrics import DENSE, W, X

from calibrant.evaluate.metrics.intervals import hit_interval


@pytest.mark.parametrize(("lost", "gained", "is_chance"), [(5, 0, True), (6, 0, False), (12, 8, True), (30, 8, False)])
def test_the_paired_test_agrees_with_the_exact_sign_test(lost, gained, is_chance):
    base = np.arange(300) >= gained
    other = np.arange(300) < 300 - lost
    assert (hit_interval(base, other, 0.95)[0] <= 0) == is_chance


@pytest.mark.parametrize(("rows", "lost", "fails"), [(75, 3, True), (75, 2, False), (16, 2, False), (400, 5, False)])
def test_a_gross_loss_needs_less_proof(store, rows, lost, fails):
    x = np.column_stack([np.ones(rows), np.arange(rows) < lost, normal(rows, 6)]).astype(np.float32)
    weights = np.zeros((8, 2), np.float32)
    weights[0, 0] = 5
    trial = Trial(store, DENSE, {"x": x, "label": np.zeros(rows, int)}, {"w": weights.copy()})
    weights[1, 1] = 9
    assert trial.accuracy(w=weights).metric.loses_more_than(0.01) == fails


def test_rows_that_show_no_spread_do_not_prove_a_loss_of_nothing(store):
    trial = Trial(store, DENSE, {"x": X[:30], "label": X[:30, 0]}, {"w": W[:, :1]}, metric="spearman")
    result = trial.accuracy().metric
    assert (result.loss, result.loss_high) == (0, pytest.approx(0.1, abs=0.001))
