"""Each method of choosing a range, as it ends up in the table of scales."""

import numpy as np
import pytest
from support.engine import Engine, graph_of, normal

METHODS = ["auto", "minmax", "percentile", "mse", "entropy"]


def limits(store, x, method, **options):
    model = graph_of(x.shape[1:], "y = MatMul(x, w)", w=(x.shape[-1], 4))
    engine = Engine(store, model, x, ranges=method, channel_factors=False, channel_shifts=False, **options)
    return tuple(side[0] for side in engine.encoding("x").limits)


def test_minmax_is_the_range_seen(store):
    x = normal(32, 16, 16) + 1
    assert limits(store, x, "minmax") == pytest.approx((x.min(), x.max()), abs=0.04)


def test_percentile_cuts_each_side_by_itself(store):
    x = normal(32, 16, 16) + 1
    assert limits(store, x, "percentile", percentile=99) == pytest.approx(np.percentile(x, [1, 99]), abs=0.03)


def test_mse_has_the_least_squared_error(store):
    x = np.float32(np.random.default_rng(0).laplace(size=(64, 64, 128)))

    def error(low, high):
        step = (high - low) / 255
        return np.mean(np.square(np.rint(np.clip(x, low, high) / step) * step - x))

    chosen = error(*limits(store, x, "mse"))
    assert chosen < 0.9 * error(x.min(), x.max())
    assert chosen < 1.05 * min(error(-reach, reach) for reach in range(4, 16))


@pytest.mark.parametrize("method", ["entropy", "percentile"])
@pytest.mark.parametrize("outlier", [100, 1e5])
def test_one_huge_value_does_not_set_the_range(store, method, outlier):
    x = normal(64, 16, 32)
    x[0, 0, 0] = outlier
    low, high = limits(store, x, method)
    assert -10 < low < -2.5
    assert 2.5 < high < 20


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", ["signed", "after Relu", "negative", "constant", "few levels"])
def test_every_method_keeps_the_bulk_of_the_values(store, method, kind):
    bell = normal(32, 16, 16)
    kinds = {"after Relu": np.maximum(bell, 0), "negative": -5 - abs(bell), "constant": 0 * bell + 3}
    x = (kinds | {"signed": bell, "few levels": np.rint(bell)})[kind]
    low, high = limits(store, x, method)
    assert low <= 0 <= high
    assert np.mean((x >= low * 1.01) & (x <= high * 1.01)) > 0.99
    assert high - low < 1.7 * (max(x.max(), 0) - min(x.min(), 0))
