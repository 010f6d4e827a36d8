"""What each switch of the fit does to the emitted model."""

import numpy as np
import pytest
from support.engine import Engine, graph_of, normal, uneven
from support.graphs import outputs_of

from calibrant.errors import InputError

PLAIN = dict.fromkeys(["channel_factors", "channel_shifts", "pair_bound", "bias_correction", "error_feedback"], False)
SIZES = np.geomspace(0.05, 5, 32, dtype=np.float32)


def dense(store, data, weight=(32, 32), **settings):
    model = graph_of((32,), "a = MatMul(x, w)  y = Add(a, b)", w=weight, b=np.full(32, 1e-3, np.float32))
    return Engine(store, model, data, **PLAIN | settings)


def gain(store, data, switch, precision="static", **settings):
    """The decibels that the switch adds on rows that calibration did not see."""
    off, on = (dense(store, data[:256], **settings, **{switch: state}).emit(precision) for state in (False, True))
    return on.sqnr({"x": data[256:]}) - off.sqnr({"x": data[256:]})


def test_factors_save_channels_a_hundred_times_smaller_than_others(store):
    assert gain(store, normal(512, 32) * SIZES, "channel_factors", weight=normal(32, 32) / SIZES[:, None]) > 8


def test_shifts_save_channels_that_are_far_from_zero(store):
    data = normal(512, 32) + np.resize(np.float32([40, -40]), 32)
    assert gain(store, data, "channel_shifts", bias_correction=True) > 8


def test_the_pair_bound_is_finer_than_seven_bits(store):
    data = np.float32(np.random.default_rng(0).uniform(-1, 1, (512, 32)))
    assert gain(store, data, "pair_bound") > 1


def test_error_feedback_pays_where_channels_are_correlated(store):
    data = normal(512, 4) @ normal(4, 32, seed=1) + normal(512, 32, seed=2) / 20
    assert gain(store, data, "error_feedback", "weights") > 5


@pytest.mark.parametrize("precision", ["static", "dynamic", "weights"])
def test_bias_correction_cancels_the_mean_error(store, precision):
    def mean_error(correcting):
        engine = dense(store, normal(256, 32) + 3, bias_correction=correcting)
        errors = engine.emit(precision).run(engine.data)[0] - outputs_of(engine.model, engine.data)[0]
        return np.abs(errors.mean(0)).mean()

    assert mean_error(True) < mean_error(False) / 5


def test_with_every_switch_off_a_variable_has_one_scale_and_weights_have_seven_bits(store):
    engine = dense(store, uneven(64, 32))
    assert not (engine.encoding("x").has_factors or engine.encoding("x").has_shifts)
    integers = np.fromfile(store.path(engine.fitted.weights["w", "static"].integers), np.int8)
    assert np.abs(integers).max() == 64


def test_a_precision_that_the_target_lacks_is_refused(store):
    with pytest.raises(InputError, match="tensorrt has no dynamic precision"):
        dense(store, normal(8, 32), target="tensorrt", precision="dynamic").emit()


@pytest.mark.parametrize("size", [0, 1e-12, 1e12])
@pytest.mark.parametrize("precision", ["static", "dynamic", "weights"])
def test_inputs_of_any_size_are_fitted(store, size, precision):
    model = graph_of((16,), "y = MatMul(x, w)", w=(16, 16))
    engine = Engine(store, model, uneven(64, 16) * np.float32(size))
    emitted = engine.emit(precision)
    if size:
        assert emitted.sqnr() > 30
    else:
        np.testing.assert_allclose(emitted.run(engine.data)[0], 0, atol=1e-6)


@pytest.mark.parametrize("rows", [1, 2])
def test_a_row_or_two_are_enough_to_fit(store, rows):
    model = graph_of((4, 4, 4), "a = Conv(x, w)  f = Flatten(a)  y = MatMul(f, v)", 2, w=(4, 4, 3, 3), v=(16, 8))
    assert Engine(store, model, normal(rows, 4, 4, 4)).emit().sqnr() > 25
