"""Each kind of weight, from the source's layout to the runtime's kernel."""

import numpy as np
import pytest
from support.engine import Engine, decibels, graph_of, normal, uneven
from support.graphs import model_of, operators, outputs_of

TARGETS = ["ort-cpu", "tensorrt"]
# The attributes, one row's shape and the weight's.
CONVS = {
    "stem": ("<strides=[2,2], pads=[1,1,1,1]>", (3, 9, 9), (8, 3, 3, 3)),
    "pointwise": ("", (7, 4, 4), (5, 7, 1, 1)),
    "strided pointwise": ("<strides=[2,2]>", (6, 5, 5), (4, 6, 1, 1)),
    "padded pointwise": ("<pads=[1,0,0,1]>", (6, 4, 4), (4, 6, 1, 1)),
    "grouped": ("<group=2>", (6, 5, 5), (8, 3, 3, 3)),
    "grouped pointwise": ("<group=3>", (12, 4, 4), (6, 4, 1, 1)),
    "depthwise": ("<group=16, pads=[1,1,1,1]>", (16, 5, 5), (16, 1, 3, 3)),
    "depth multiplier": ("<group=4>", (4, 5, 5), (8, 1, 3, 3)),
    "one channel": ("", (1, 6, 6), (1, 1, 3, 3)),
    "dilated": ("<dilations=[2,1], pads=[2,0,1,1]>", (4, 7, 7), (4, 4, 3, 2)),
    "same lower": ('<auto_pad="SAME_LOWER", strides=[2,2]>', (4, 7, 6), (4, 4, 2, 3)),
    "1-D": ('<auto_pad="SAME_UPPER">', (5, 12), (6, 5, 4)),
    "3-D": ("<pads=[1,0,1,1,0,1]>", (3, 4, 4, 4), (4, 3, 2, 2, 2)),
}


def channel_sqnr(emitted, feeds=None):
    """Of the worst channel on axis 1: a scale on the wrong axis loses the small ones."""
    feeds = feeds or emitted.engine.data
    got, expected = (each[0].swapaxes(0, 1) for each in (emitted.run(feeds), outputs_of(emitted.engine.model, feeds)))
    return min(map(decibels, got, expected, strict=True))


def spread(*shape, axis):
    """Weights whose sizes differ ten thousand times along the axis."""
    return normal(*shape, seed=5) * np.geomspace(1e-3, 10, shape[axis], dtype=np.float32).reshape(
        -1, *[1] * (len(shape) - 1 - axis)
    )


@pytest.mark.parametrize("name", CONVS)
def test_each_kind_of_conv_is_an_integer_kernel(store, name):
    attributes, row, weight = CONVS[name]
    model = graph_of(row, f"y = Conv{attributes}(x, w, b)", w=weight, b=weight[:1])
    engine = Engine(store, model, uneven(32, *row, axis=1))
    emitted = engine.emit()
    assert emitted.kernels["QLinearConv"] == 1
    assert emitted.stored(weight) == {"INT8": 1}
    assert emitted.sqnr() > 32
    assert engine.emit("weights").sqnr() > 38
    [expected] = outputs_of(model, engine.data)
    assert emitted.coverage.layers[0].multiplies == expected[0].size * np.prod(weight[1:])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("inputs", "outputs", "groups"), [(3, 8, 1), (8, 8, 1), (8, 8, 2)])
def test_conv_transpose_has_its_scales_on_the_axis_of_its_outputs(store, inputs, outputs, groups, target):
    shape = inputs, outputs // groups, 3, 3
    weight = spread(*shape, axis=int(groups == 1))
    body = f"y = ConvTranspose<group={groups}, strides=[2,2]>(x, w, b)"
    model = graph_of((inputs, 4, 4), body, w=weight, b=1e-4 * normal(outputs))
    emitted = Engine(store, model, normal(16, inputs, 4, 4), target=target).emit()
    assert emitted.stored(shape) == {"INT8": 1}
    assert channel_sqnr(emitted) > 35


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("attributes", "bias"),
    [("transB=1", (3,)), ("transB=1", (1, 3)), ("alpha=2.0", (3,)), ("alpha=-0.5, beta=3.0", (1,)), ("beta=0.0", (3,))],
)
def test_gemm_keeps_its_attributes_in_an_integer_kernel(store, attributes, bias, target):
    weight = (3, 5) if "transB" in attributes else (5, 3)
    model = graph_of((5,), f"a = Gemm<{attributes}>(x, w, b)  y = Gemm(a, v)", w=weight, b=3 + normal(*bias), v=(3, 4))
    engine = Engine(store, model, uneven(96, 5) / 10, target=target)
    for precision in engine.target.precisions:
        emitted = engine.emit(precision)
        assert emitted.sqnr() > 30
        assert emitted.agreement() > 35
        # These layers are too narrow for blocks.
        assert target != "ort-cpu" or emitted.coverage.integer_multiply_share == (precision in ("static", "dynamic"))


@pytest.mark.parametrize("batch", ["n", "1"])
def test_a_matmul_and_its_bias_are_one_integer_kernel(store, batch):
    text = f"g (float[{batch}, 16] x) => (float[{batch}, 8] y) {{ a = MatMul(x, w)  y = Add(b, a) }}"
    emitted = Engine(store, model_of(text, w=(16, 8), b=(8,)), normal(64, 16)).emit()
    assert emitted.kernels["MatMulIntegerToFloat"] == 1
    assert not {"Gemm", "MatMul", "Cast"} & set(emitted.kernels)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("body", "row", "weight", "rank", "why"),
    [
        ("y = MatMul(x, w)", (2, 5, 4), (2, 4, 3), 4, "batch axis"),
        ("y = MatMul(w, x)", (6, 5), (7, 6), 3, "left operand"),
        ("t = Gemm<transB=1>(w, x)  y = Transpose(t)", (6,), (7, 6), 2, "left operand"),
        ("t = Neg(x)  y = Gemm(x, w, t)", (6,), (6, 6), 2, "bias"),
    ],
)
def test_a_weight_without_a_kernel_is_stored_in_int8_with_the_reason(store, body, row, weight, rank, why, target):
    engine = Engine(store, graph_of(row, body, rank, w=weight), normal(16, *row), target=target)
    emitted = engine.emit()
    assert emitted.stored(weight) == {"INT8": 1}
    assert why in engine.planned.layers[0].limit
    assert emitted.sqnr() > 35


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_recurrent_weights_are_stored_in_int8(store, op, gates, target):
    body = f"""
        t = Transpose<perm=[1,0,2]>(x)
        "", last = {op}<hidden_size=8, direction="bidirectional">(t, w, r)   y = Transpose<perm=[1,0,2]>(last)
    """
    shapes = {"w": (2, gates * 8, 6), "r": (2, gates * 8, 8)}
    emitted = Engine(store, graph_of((5, 6), body, **shapes), normal(16, 5, 6), target=target).emit()
    assert [emitted.stored(shape) for shape in shapes.values()] == [{"INT8": 1}] * 2
    assert emitted.coverage.int8_weight_share == 1
    assert emitted.sqnr() > 33


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("head", ["t = Transpose(table)  y = MatMul(h, t)", "y = Gemm<transB=1>(h, table)"])
def test_a_table_that_is_also_the_head_is_stored_once(store, head, target):
    text = f"g (int64[n] ids) => (float[n, 600] y) {{ e = Gather(table, ids)  h = Tanh(e)  {head} }}"
    model = model_of(text, table=uneven(600, 16) / 30)
    engine = Engine(store, model, {"ids": np.arange(0, 600, 5)}, target=target)
    for precision in sorted({*engine.target.precisions} - {"blocks8"}):
        emitted = engine.emit(precision)
        assert emitted.stored((600, 16)) == {"INT8": 1}
        assert emitted.sqnr({"ids": np.arange(-3, 50)}) > 32
        assert target != "ort-cpu" or emitted.coverage.integer_multiply_share == (precision != "weights")


@pytest.mark.parametrize("target", TARGETS)
def test_two_gemms_read_one_weight_both_ways(store, target):
    model = graph_of((12,), "a = Gemm(x, w)  h = Tanh(a)  y = Gemm<transB=1>(h, w)", w=(12, 20))
    emitted = Engine(store, model, uneven(64, 12) / 20, target=target).emit()
    assert emitted.stored((12, 20)) == {"INT8": 1}
    assert emitted.sqnr() > 30


def test_each_row_of_a_table_has_its_own_scale(store):
    table = spread(40, 8, axis=0)
    table[3] = 0
    model = model_of("g (int64[n, 2] ids) => (float[n, 2, 8] y) { y = Gather(table, ids) }", table=table)
    ids = np.arange(40).reshape(20, 2)
    [rows] = Engine(store, model, {"ids": ids}).emit().run({"ids": ids})
    assert (np.abs(rows.reshape(40, 8) - table) <= np.abs(table).max(1, keepdims=True) / 250).all()


def test_convs_that_share_a_bias_each_get_it_in_their_own_scale(store):
    body = "b0 = Conv(x, w, b)  loud = Exp(b0)  y = Conv(loud, v, b)"
    model = graph_of((4, 4, 4), body, w=(4, 4, 1, 1), v=(4, 4, 1, 1), b=np.float32([1, -2, 3, 2]))
    assert Engine(store, model, normal(32, 4, 4, 4) / 2).emit().sqnr() > 30


@pytest.mark.parametrize("target", TARGETS)
def test_a_large_bias_beside_tiny_weights_does_not_overflow(store, target):
    weight = normal(2, 4, 1, 1) * np.float32([1e-7, 1])[:, None, None, None]
    model = graph_of(
        (4, 4, 4),
        "a = Conv(x, w, b)  y = Conv(a, v)",
        w=weight,
        b=np.float32([5, 0]),
        v=np.eye(2, dtype=np.float32)[..., None, None],
    )
    engine = Engine(store, model, normal(16, 4, 4, 4), target=target)
    np.testing.assert_allclose(engine.emit().run(engine.data)[0][:, 0], 5, atol=0.1)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dead", ["filter", "Relu", "weight"])
def test_dead_channels_get_usable_scales(store, dead, target):
    weight, bias = normal(4, 4, 1, 1), np.full(4, -1000 if dead == "Relu" else 0, np.float32)
    weight[: {"filter": 1, "Relu": 0, "weight": 4}[dead]] = 0
    body = "a = Conv(x, w, b)  h = Relu(a)  y = Conv(h, v, c)"
    model = graph_of((4, 4, 4), body, w=weight, b=bias, v=(4, 4, 1, 1), c=(4,))
    emitted = Engine(store, model, normal(16, 4, 4, 4), target=target).emit()
    slots = {"QuantizeLinear": [1], "DequantizeLinear": [1], "QLinearConv": [1, 4, 6]}
    for node in emitted.model.graph:
        for slot in slots.get(node.op_type, []):
            scales = node.inputs[slot].const_value.numpy()
            assert np.isfinite(scales).all() and (scales >= np.finfo(np.float32).tiny).all()
    assert emitted.sqnr() > 30


def test_a_relu_between_symmetric_gemms_is_kept(store):
    model = graph_of((8,), "a = Gemm(x, w)  h = Relu(a)  y = Gemm(h, v)", w=(8, 8), v=np.eye(8, dtype=np.float32))
    emitted = Engine(store, model, normal(64, 8), target="tensorrt").emit()
    assert emitted.run(emitted.engine.data)[0].min() > -0.02
    assert emitted.sqnr() > 30


@pytest.mark.parametrize("precision", ["static", "dynamic"])
def test_a_decoder_runs_with_and_without_a_past(store, precision):
    text = """g (float[n, tokens, 16] x, float[n, past, 16] cache) => (float[n, ?, 16] y, float[n, ?, 16] present) {
        k = MatMul(x, wk)   present = Concat<axis=1>(cache, k)   old = MatMul(cache, wo)   all = Concat<axis=1>(old, k)
        q = MatMul(x, wq)   turned = Transpose<perm=[0,2,1]>(present)   scores = MatMul(q, turned)
        attention = Softmax(scores)   y = MatMul(attention, all)
    }"""
    model = model_of(text, **{name: normal(16, 16, seed=seed) / 8 for seed, name in enumerate(["wk", "wq", "wo"])})
    caches = [normal(row % 3 * 2, 16, seed=row) for row in range(48)]
    emitted = Engine(store, model, {"x": normal(48, 3, 16), "cache": caches}).emit(precision)
    assert all(layer.integer_kernel for layer in emitted.coverage.layers)
    for tokens, past in ((3, 0), (1, 4)):
        assert emitted.sqnr({"x": normal(2, tokens, 16), "cache": normal(2, past, 16, seed=1)}) > 28


def test_a_model_of_opset_7_is_quantized(store):
    body = "a = Conv(x, w)  r = Clip<min=0.0, max=6.0>(a)  c = Conv(r, u)  f = Flatten(c)  y = Gemm(f, v, b)"
    model = graph_of((4, 3, 3), body, 2, opset=7, w=(4, 4, 1, 1), u=(4, 4, 2, 2), v=(16, 5), b=(5,))
    emitted = Engine(store, model, normal(64, 4, 3, 3)).emit()
    assert emitted.coverage.integer_multiply_share == 1
    assert emitted.sqnr() > 28


@pytest.mark.parametrize("precision", ["static", "dynamic", "weights"])
def test_half_precision_ports_stay_so(store, precision):
    text = "g (float16[n, 16] x) => (float16[n, 16] y) { a = MatMul(x, w)  h = Relu(a)  y = MatMul(h, w) }"
    model = model_of(text, w=np.float16(normal(16, 16) / 4))
    emitted = Engine(store, model, np.float16(normal(96, 16, seed=1))).emit(precision)
    assert emitted.stored((16, 16)) == {"INT8": 1}
    assert emitted.sqnr() > 30


def test_int8_weights_with_float_compute_cost_nothing_at_run_time(store):
    body = "a = Conv(x, w)  f = Flatten(a)  y = MatMul(f, v)"
    emitted = Engine(
        store, graph_of((8, 2, 2), body, 2, w=(32, 8, 2, 2), v=(32, 32)), uneven(32, 8, 2, 2, axis=1)
    ).emit("weights")
    assert set(emitted.kernels) == {"Conv", "Flatten", "MatMul"}


def test_a_conv_never_gets_dynamic_scales(store):
    model = graph_of((4, 2, 2), "a = Conv(x, w)  f = Flatten(a)  y = MatMul(f, v)", 2, w=(8, 4, 2, 2), v=(8, 8))
    emitted = Engine(store, model, normal(32, 4, 2, 2), precision="dynamic").emit("dynamic")
    assert [layer.precision for layer in emitted.coverage.layers] == ["weights", "dynamic"]
    assert "ConvInteger" not in operators(emitted.model)
