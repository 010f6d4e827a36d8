"""Statistics are those of the real rows, however the rows arrive."""

import tracemalloc

import numpy as np
import pytest
from support.engine import Engine, graph_of, normal
from support.graphs import ernie, ernie_rows, model_of

from calibrant.gate.drift import measure_drift
from calibrant.quant.calibrate.statistics import Statistics, get_ranges, read_sample
from calibrant.quant.spec.fit import Fitted
from calibrant.store.documents import get_table

RISING = np.geomspace(0.1, 10, 24, dtype=np.float32)


def extremes(engine, value, statistics=None):
    """The lowest and highest value of each channel, and the number of positions."""
    ranges = get_ranges(engine.store, Statistics.get(engine.store, statistics or engine.statistics).ranges)
    seen = ranges[engine.index(value)]
    return seen.low.min(0), seen.high.max(0), seen.count.sum()


def assert_same_scales(engine, one, other, **options):
    first, second = (Fitted.get(engine.store, engine.fit_to(each, **options)).encodings for each in (one, other))
    assert first.keys() == second.keys()
    for index, encoding in first.items():
        np.testing.assert_allclose(second[index].limits, encoding.limits, rtol=1e-3, atol=1e-4)


def convs(store):
    model = graph_of((3, 8, 8), "a = Conv(x, w)  h = Relu(a)  y = Conv(h, v)", w=(8, 3, 3, 3), v=(4, 8, 1, 1))
    return Engine(store, model, normal(24, 3, 8, 8) * RISING[:, None, None, None])


def encoder(store):
    return Engine(store, ernie(1), ernie_rows(24))


def unpacked_encoder(store):
    return Engine(store, ernie(1, every_token=True), ernie_rows(24), skip=["skip-padding"])


def time_major(store):
    body = "t = Transpose<perm=[1,0,2]>(x)  a = MatMul(t, w)  y = ReduceMax<axes=[0], keepdims=0>(a)"
    return Engine(store, graph_of((20, 8), body, 2, w=(8, 8)), normal(24, 20, 8), skip=["sink-transposes"])


@pytest.mark.parametrize("make", [convs, encoder, unpacked_encoder, time_major])
def test_scales_do_not_depend_on_batch_size_order_or_shards(store, make):
    engine, few = make(store), {"sampled_positions": 64}
    backwards = {name: rows[::-1] for name, rows in engine.data.items()}
    first = engine.calibrate(batch_size=1, **few)
    for other in (engine.calibrate(batch_size=7, **few), engine.calibrate(backwards, shards=3, batch_size=2, **few)):
        assert Statistics.get(store, other).rows == 24
        assert_same_scales(engine, first, other)


@pytest.mark.parametrize("method", ["minmax", "percentile", "mse", "entropy"])
def test_no_range_method_depends_on_batching(store, method):
    engine = convs(store)
    assert_same_scales(engine, engine.calibrate(batch_size=1), engine.calibrate(shards=2, batch_size=6), ranges=method)


def test_the_same_rows_give_the_same_bytes(store, tmp_path):
    assert convs(store).emit().file.read_bytes() == convs(type(store)(tmp_path / "other")).emit().file.read_bytes()


def test_ranges_are_exact_though_few_positions_are_kept(store):
    engine = convs(store)
    statistics = engine.calibrate(sampled_positions=64)
    low, high, count = extremes(engine, "x", statistics)
    np.testing.assert_array_equal([low, high], [engine.data["x"].min((0, 2, 3)), engine.data["x"].max((0, 2, 3))])
    assert count == 24 * 64
    assert len(read_sample(store, Statistics.get(store, statistics).variables[engine.index("x")]).values) < 2 * 64


def test_padding_stays_out(store):
    text = """g (float[n, tokens, 8] x, int64[n, tokens] attention_mask) => (float[n, tokens, 8] y) {
        a = MatMul(x, w)   wide = Unsqueeze(attention_mask, last)   real = Cast<to=1>(wide)   y = Mul(a, real)
    }"""
    x, real = normal(24, 6, 8), np.arange(6) < np.resize([2, 6, 4], 24)[:, None]
    x[~real] = 1000
    engine = Engine(store, model_of(text, w=(8, 8), last=[2]), {"x": x, "attention_mask": np.int64(real)})
    _, high, count = extremes(engine, "x")
    np.testing.assert_array_equal(high, x[real].max(0))
    assert count == real.sum()
    assert engine.encoding("x").limits[1].max() < 10


def test_the_filler_of_a_fixed_batch_stays_out(store):
    model = model_of("g (float[4, 8] x) => (float[4, 8] y) { y = MatMul(x, w) }", w=(8, 8))
    engine = Engine(store, model, normal(10, 8))
    assert extremes(engine, "x")[2] == 10
    assert sum(Statistics.get(store, engine.statistics).multiplies.values()) == 10 * 64


@pytest.mark.parametrize("method", ["auto", "entropy"])
def test_rows_may_differ_in_length(store, method):
    rows = [normal(3 + 2 * (seed % 2), 8, seed=seed) for seed in range(32)]
    engine = Engine(store, graph_of(("tokens", 8), "y = MatMul(x, w)", w=(8, 8)), {"x": rows}, ranges=method)
    np.testing.assert_array_equal(extremes(engine, "x")[0], np.concatenate(rows).min(0))
    assert engine.emit().sqnr({"x": rows[1][None]}) > 25


@pytest.mark.parametrize(("threshold", "precision"), [(1.0, "static"), (100.0, "weights")])
def test_a_tensor_may_be_empty(store, threshold, precision):
    text = """g (float[1, 8] x) => (float[?, 8] y) {
        top = ReduceMax<axes=[1], keepdims=0>(x)   loud = Greater(top, threshold)
        kept = Compress<axis=0>(x, loud)   y = MatMul(kept, w)
    }"""
    emitted = Engine(store, model_of(text, w=(8, 8), threshold=threshold), normal(48, 8)).emit()
    assert emitted.coverage.layers[0].precision == precision
    assert emitted.run({"x": np.zeros((1, 8), np.float32)})[0].shape == (0, 8)


def test_values_that_are_not_finite_stay_out(store):
    x = np.abs(normal(48, 4, 8)) + 0.1
    x[::4, 0, 0], x[1::4, 1, 1] = 0, -1
    engine = Engine(store, graph_of((4, 8), "h = Log(x)  y = MatMul(h, w)", w=(8, 8)), x)
    assert np.isfinite(extremes(engine, "h")[0]).all()
    assert engine.emit().sqnr({"x": x[2::4]}) > 30


def test_memory_does_not_grow_with_the_rows(store):
    model = graph_of((1, 32, 32), "h = Conv(x, w)  y = Conv(h, v)", w=(32, 1, 1, 1), v=(1, 32, 1, 1))
    engine = Engine(store, model, normal(8, 1, 32, 32))

    def peak(rows):
        data = {"x": normal(rows, 1, 32, 32)}
        tracemalloc.start()
        engine.calibrate(data, sampled_positions=256)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    all_activations = 256 * 32 * 32 * 32 * 4
    assert peak(256) - peak(8) < all_activations / 10


def test_drift_is_the_share_of_new_values_that_would_be_clipped(store):
    x = np.float32(np.random.default_rng(0).uniform(-1, 1, (256, 8)))
    model = graph_of((8,), "y = MatMul(x, w)", w=(8, 8))
    engine = Engine(store, model, x, ranges="minmax", channel_factors=False, channel_shifts=False)
    for growth, share in ((1, 0), (2, 0.5)):
        drift = measure_drift(store, plan=engine.plan, statistics=engine.calibrate({"x": growth * x}), fit=engine.fit)
        assert get_table(store, drift).to_pylist() == [
            {"variable": "x", "clipped_share": pytest.approx(share, abs=0.03)}
        ]
