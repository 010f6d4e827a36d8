"""Block-wise weights, in ONNX Runtime's own kernels."""

import numpy as np
import pytest
from support.engine import Engine, decibels, graph_of, normal, uneven
from support.graphs import model_of, operators

from calibrant.graph.memory.buffers import MemoryPlan, plan_memory
from calibrant.quant.emit.weights import restore
from calibrant.quant.fit.step import fit_layers
from calibrant.quant.spec.precision import BLOCKS4, BLOCKS8, TABLE4
from calibrant.search.eligibility import obstacle

LEAST_DB = {BLOCKS8: 36, BLOCKS4: 18}
both = pytest.mark.parametrize("precision", LEAST_DB)


def engine_of(store, model, data, precision, **options):
    engine = Engine(store, model, data, precision="blocks8", **options)
    if precision != BLOCKS8:
        steps = {"graph": engine.graph, "plan": engine.plan, "statistics": engine.statistics}
        settings = {"target": engine.target, "precision": "auto", "options": engine.options}
        engine.fit = fit_layers(store, four_bits=True, **steps, **settings)
    return engine


@both
@pytest.mark.parametrize(
    ("width", "body"),
    [
        (45, "p = MatMul(x, w)  y = Add(p, b)"),
        (96, "y = MatMul(x, w)"),
        (190, "y = Gemm<transB=1, alpha=0.5, beta=2.0>(x, t, b)"),
    ],
)
def test_a_layer_of_any_width_is_one_kernel(store, precision, width, body):
    model = graph_of((width,), body, w=(width, 21), t=(21, width), b=(21,))
    emitted = engine_of(store, model, uneven(64, width), precision).emit(precision)
    assert emitted.kernels["MatMulNBits"] == 1 and set(emitted.kernels) <= {"MatMulNBits", "Mul"}
    assert emitted.coverage.integer_multiply_share == 1
    assert emitted.sqnr({"x": uneven(16, width, seed=1)}) > LEAST_DB[precision]


def test_a_narrow_layer_has_no_blocks(store):
    engine = Engine(store, graph_of((8,), "y = MatMul(x, w)", w=(8, 64)), normal(16, 8))
    assert "32 inputs" in obstacle(engine.planned.layers[0], engine.fitted, BLOCKS8)


def test_factors_and_shifts_fold_into_a_norm_and_cure_loud_channels(store):
    gain, weight = np.ones(64, np.float32), normal(64, 48)
    gain[::16], weight[::16] = 60, weight[::16] / 60
    model = graph_of((4, 64), "n = LayerNormalization(x, g, b)  y = MatMul(n, w)", g=gain, b=gain / 2, w=weight)
    fitted, plain = (
        engine_of(store, model, normal(32, 4, 64), BLOCKS8, channel_factors=on, channel_shifts=on).emit(BLOCKS8)
        for on in (True, False)
    )
    assert operators(fitted.model) == {"LayerNormalization": 1, "MatMulNBits": 1}
    assert fitted.sqnr() > plain.sqnr() + 12


def test_error_feedback_uses_correlated_inputs(store):
    model, data = graph_of((64,), "y = MatMul(x, w)", w=(64, 48)), normal(600, 8) @ normal(8, 64)
    fed, nearest = (
        engine_of(store, model, data[:500], BLOCKS4, error_feedback=on).emit(BLOCKS4).sqnr({"x": data[500:]})
        for on in (True, False)
    )
    assert fed > nearest + 6


@both
@pytest.mark.parametrize("width", [64, 75])
def test_a_tied_table_and_head_share_their_bytes(store, precision, width):
    table = normal(300, width) * np.geomspace(0.2, 2, width, dtype=np.float32)
    text = "g (int64[n, 3] x) => (float[n, 3, 300] y) { e = Gather(table, x)  h = Tanh(e)  y = MatMul(h, head) }"
    ids = np.random.default_rng(0).integers(-300, 300, (200, 3))
    emitted = engine_of(store, model_of(text, table=table, head=table.T.copy()), ids, precision).emit(precision)
    assert emitted.kernels["GatherBlockQuantized"] == emitted.kernels["MatMulNBits"] == 1
    assert MemoryPlan.get(store, plan_memory(store, graph=emitted.ref, shapes={"x": (2, 3)})).unsized == 0
    assert emitted.file.stat().st_size < table.nbytes * precision.bits / 32 * 2
    assert emitted.sqnr() > LEAST_DB[precision] - 3


def test_a_table_in_four_bits_gives_the_rows_that_were_fitted(store):
    model = model_of("g (int64[n] x) => (float[n, 90] y) { y = Gather(table, x) }", table=(50, 90))
    engine = engine_of(store, model, np.arange(50), BLOCKS4)
    emitted = engine.emit("weights", table=TABLE4)
    fitted = restore(store, engine.planned.layers[0], engine.fitted.weights["table", TABLE4])
    assert decibels(emitted.run(engine.data)[0], fitted) > 100 > emitted.sqnr() > 20


@both
@pytest.mark.parametrize("flags", [(True, False), (True,)])
def test_branches_share_a_weight_even_if_the_data_never_took_one(store, precision, flags):
    def branch(n, last):
        body = f"n{n} = LayerNormalization(x, g, b)  h{n} = MatMul(n{n}, w)  y{n} = MatMul(h{n}, {last})"
        return f"b{n} () => (float[1, 64] y{n}) {{ {body} }}"

    choice = f"y = If<then_branch = {branch(0, 'u')}, else_branch = {branch(1, 'v')}>(flag)"
    constants = {"g": uneven(64), "b": (64,)} | dict.fromkeys("wuv", (64, 64))
    model = model_of(f"g (float[1, 64] x, bool flag) => (float[1, 64] y) {{ {choice} }}", **constants)
    emitted = engine_of(store, model, {"x": normal(200, 64), "flag": np.resize(flags, 200)}, precision).emit(precision)
    assert emitted.kernels["MatMulNBits"] == 4
    assert emitted.stored((64, 1, 8 * precision.bits)) == {"UINT8": 3}
    for flag in (True, False):
        assert emitted.sqnr({"x": normal(1, 64, seed=5), "flag": np.array(flag)}) > LEAST_DB[precision] - 5


@both
def test_a_layer_in_float_can_read_a_block_wise_weight(store, precision):
    model = graph_of((40,), "h = MatMul(x, w)  t = Tanh(h)  y = MatMul(t, w)", w=normal(40, 40) / 50)
    engine = engine_of(store, model, uneven(64, 40), precision)
    first, second = (layer.name for layer in engine.planned.layers)
    emitted = engine.emit_precisions({first: precision, second: "weights"})
    assert emitted.kernels["MatMulNBits"] == 1 and not emitted.kernels["Cast"]
    assert not emitted.stored((40, 40)) and emitted.sqnr() > LEAST_DB[precision] - 8


@pytest.mark.parametrize(("last", "kernels"), [(BLOCKS4, 1), (BLOCKS8, 2)])
def test_layers_of_one_input_and_as_many_bits_are_one_kernel(store, last, kernels):
    body = "q = MatMul(x, u)  p = MatMul(x, v)  k = Add(p, b)  r = MatMul(x, w)  y = Concat<axis=1>(r, q, k)"
    model = graph_of((96,), body, u=(96, 9), v=(96, 5), b=uneven(5), w=(96, 7))
    emitted = engine_of(store, model, normal(200, 96), BLOCKS4).emit(BLOCKS4, w=last)
    assert (emitted.kernels["MatMulNBits"], emitted.kernels["Concat"]) == (kernels, 1)
    assert emitted.coverage.integer_multiply_share == 1 and emitted.sqnr() > LEAST_DB[BLOCKS4]
