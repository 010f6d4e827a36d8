"""The `dynamic` precision gives each token a scale of its own."""

import numpy as np
import pytest
from support.engine import Engine, decibels, graph_of, normal
from support.graphs import model_of, outputs_of

from calibrant.store.objects import Store


@pytest.fixture(scope="module", params=[("Neg", 17), ("Relu", 18), ("Softplus", 21)], ids=str)
def emitted(request, tmp_path_factory):
    op, opset = request.param
    text = f"g (float[n, tokens, 16] x) => (float[n, tokens, 8] y) {{ h = {op}(x)  a = MatMul(h, w)  y = Add(a, b) }}"
    model = model_of(text, opset, w=(16, 8), b=(8,))
    store = Store(tmp_path_factory.mktemp("dynamic"))
    return Engine(store, model, normal(32, 6, 16), precision="dynamic").emit("dynamic")


@pytest.mark.parametrize("shape", [(1, 1), (1, 7), (3, 1), (16, 16)])
def test_any_number_of_tokens_runs_in_integers(emitted, shape):
    assert emitted.coverage.integer_multiply_share == 1
    assert emitted.sqnr({"x": normal(*shape, 16, seed=1)}) > 32


@pytest.mark.parametrize("shape", [(0, 4), (2, 0)])
def test_no_tokens_give_an_empty_result(emitted, shape):
    assert emitted.run({"x": normal(*shape, 16)})[0].shape == (*shape, 8)


def test_a_token_of_zeros_gives_what_it_does_in_float(emitted):
    assert emitted.sqnr({"x": np.zeros((1, 2, 16), np.float32)}) > 28


def test_a_loud_token_is_not_clipped_and_does_not_touch_the_others(emitted):
    x = normal(2, 4, 16, seed=1)
    [before] = emitted.run({"x": x})
    x[0, 0] *= 1000
    [after], [expected] = emitted.run({"x": x}), outputs_of(emitted.engine.model, {"x": x})
    np.testing.assert_array_equal(after.reshape(8, 8)[1:], before.reshape(8, 8)[1:])
    assert decibels(after[0, 0], expected[0, 0]) > 30


@pytest.mark.parametrize("precision", ["static", "dynamic"])
def test_an_input_of_rank_1_keeps_its_rank(store, precision):
    model = model_of("g (float[16] x) => (float[8] y) { a = MatMul(x, w)  y = Add(a, b) }", w=(16, 8), b=(8,))
    assert Engine(store, model, normal(64, 16)).emit(precision).sqnr({"x": normal(16)}) > 30


@pytest.mark.parametrize("precision", ["static", "dynamic"])
@pytest.mark.parametrize("shape", [(1, 8), (8, 1), (1, 1)])
def test_a_layer_with_one_input_or_output_channel(store, shape, precision):
    emitted = Engine(store, graph_of(shape[:1], "y = MatMul(x, w)", w=shape), normal(64, shape[0])).emit(precision)
    assert emitted.sqnr() > 32
