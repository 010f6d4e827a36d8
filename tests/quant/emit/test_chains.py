"""A Conv's result stays in 8 bits on its way to the next Conv."""

import numpy as np
import pytest
from support.engine import Engine, graph_of, normal, uneven
from support.graphs import operators
from support.oldest_runtime import assert_runs_in_oldest

from calibrant.quant.plan.chain_rules import RULES, Rule
from calibrant.runtime.ort import optimized_graph

SIZES = np.geomspace(0.2, 2, 8, dtype=np.float32)
WEIGHTS = {
    "w": normal(8, 4, 3, 3, seed=1) * SIZES[:, None, None, None] / 3,
    "u": (8, 4, 1, 1),
    "b": (8,),
    "zero": 0.0,
    "six": 6.0,
}
SECOND = "c = Conv(x, u)"
TWICE = np.float32([1, 1, 2, 2])
# From `a` to `h`: the text, the channels of `h`, and more constants.
CHAINS = {
    "Relu": ("h = Relu(a)", 8, {}),
    "Clip": ("h = Clip(a, zero, one)", 8, {"one": 1.0}),
    "Add": (f"{SECOND}  h = Add(a, c)", 8, {}),
    "Add and Relu": (f"{SECOND}  s = Add(a, c)  h = Relu(s)", 8, {}),
    "Sum and Clip": (f"{SECOND}  s = Sum(a, c)  h = Clip(s, zero, six)", 8, {}),
    "Add to itself": ("h = Add(a, a)", 8, {}),
    "broadcasting Add": ("c = Conv(x, whole)  h = Add(c, a)", 8, {"whole": (8, 4, 6, 6)}),
    "Add of one channel": ("c = Conv(x, single)  h = Add(a, c)", 8, {"single": (1, 4, 1, 1)}),
    "MaxPool": ("h = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1], strides=[2,2]>(a)", 8, {}),
    "AveragePool": ("h = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(a)", 8, {}),
    "AveragePool with padding": ("h = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(a)", 8, {}),
    "AveragePool of opset 19": ("h = AveragePool<kernel_shape=[2,2], dilations=[1,1]>(a)", 8, {"opset": 19}),
    "GlobalAveragePool": ("r = Relu(a)  h = GlobalAveragePool(r)", 8, {}),
    "LeakyRelu": ("h = LeakyRelu<alpha=0.1>(a)", 8, {}),
    "SiLU": ("s = Sigmoid(a)  h = Mul(a, s)", 8, {}),
    "SiLU the other way round, and Add": (f"{SECOND}  s = Sigmoid(a)  m = Mul(s, a)  h = Add(m, c)", 8, {}),
    "HardSwish": ("h = HardSwish(a)", 8, {}),
    "Concat": (f"{SECOND}  h = Concat<axis=1>(a, c)", 16, {}),
    "Concat of Relu and signed": (f"{SECOND}  r = Relu(a)  h = Concat<axis=-3>(r, c)", 16, {}),
    "Concat of Clip and Relu": (
        f"{SECOND}  r = Relu(a)  k = Clip(c, zero, one)  h = Concat<axis=1>(r, k)",
        16,
        {"one": 1.0},
    ),
    "Concat with itself": ("h = Concat<axis=1>(a, a)", 16, {}),
    "Concat of pixels": (f"{SECOND}  h = Concat<axis=2>(a, c)", 8, {}),
    "Split": ("p, q = Split<axis=1>(a, parts)  h = Concat<axis=1>(q, p)", 8, {"parts": [3, 5]}),
    "Split with an unread part": ("p, h = Split<axis=1>(a, parts)", 5, {"parts": [3, 5]}),
    "Slice": ("h = Slice(a, first, last, first)", 4, {"first": [1], "last": [5]}),
    "Pad": ("p = Pad(a, pads)  h = MaxPool<kernel_shape=[2,2]>(p)", 8, {"pads": [0, 0, 1, 1] * 2}),
    "reflecting Pad": ('h = Pad<mode="reflect">(a, pads)', 8, {"pads": [0, 0, 1, 1] * 2}),
    "Resize": ('h = Resize(a, "", scales)', 8, {"scales": TWICE}),
    "DepthToSpace": ("h = DepthToSpace<blocksize=2>(a)", 2, {}),
    "DepthToSpace by channel": ('h = DepthToSpace<blocksize=2, mode="CRD">(a)', 2, {}),
    "channel shuffle": (
        "g = Reshape(a, groups)  t = Transpose<perm=[0,2,1,3,4]>(g)  h = Reshape(t, merged)",
        8,
        {"groups": [0, 2, 4, 6, 6], "merged": [0, 8, 6, 6]},
    ),
    "Reshape of opset 21": ("h = Reshape(a, merged)", 4, {"merged": [0, 4, 12, 6], "opset": 21}),
}
BREAKS = {
    "Resize to named sizes": ('h = Resize<axes=[3,2]>(a, "", "", sizes)', 8, {"sizes": [9, 12], "opset": 18}),
    "Resize of named axes": ('h = Resize<axes=[2,3]>(a, "", scales)', 8, {"scales": TWICE[2:], "opset": 18}),
    "Resize of one axis": ('h = Resize<axes=[3]>(a, "", scales)', 8, {"scales": TWICE[3:], "opset": 18}),
    "Pad with a value": ("p = Pad(a, pads, six)  h = MaxPool<kernel_shape=[2,2]>(p)", 8, {"pads": [0, 0, 1, 1] * 2}),
    "Pad of channels": ("h = Pad(a, pads)", 10, {"pads": [0, 1, 0, 0] * 2}),
    "linear Resize": ('h = Resize<mode="linear">(a, "", scales)', 8, {"scales": TWICE}),
    "Resize of channels": ('h = Resize(a, "", scales)', 16, {"scales": np.float32([1, 2, 1, 1])}),
    "signed Clip": ("h = Clip(a, low, six)", 8, {"low": -0.5}),
    "Relu and a second reader": ("r = Relu(a)  h = Add(r, a)", 8, {}),
    "Add of a constant": ("h = Add(a, plane)", 8, {"plane": (8, 6, 6)}),
    "squeeze-excite": ("m = GlobalAveragePool(a)  g = HardSigmoid(m)  h = Mul(a, g)", 8, {}),
    "SiLU before a shuffle": ("s = Sigmoid(a)  m = Mul(a, s)  h = Reshape(m, merged)", 4, {"merged": [0, 4, 12, 6]}),
    "HardSigmoid": ("h = HardSigmoid(a)", 8, {}),
}


def engine_of(store, between, channels, constants, **settings):
    body = f"a = Conv<pads=[1,1,1,1]>(x, w, b)  {between}  y = Conv(h, v)"
    model = graph_of((4, 6, 6), body, v=(4, channels, 1, 1), **WEIGHTS, **constants)
    return Engine(store, model, normal(24, 4, 6, 6), **settings)


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_is_quantized_once_and_every_conv_is_an_integer_kernel(store, name):
    engine = engine_of(store, *CHAINS[name])
    emitted = engine.emit()
    assert all(layer.integer_kernel for layer in emitted.coverage.layers)
    assert emitted.kernels["QuantizeLinear"] == emitted.kernels["DequantizeLinear"] == 1
    assert emitted.coverage.integer_multiply_share == 1
    assert emitted.sqnr() > 27
    assert emitted.agreement() > 40
    for weight in ("w", "v"):
        assert engine.emit(**{weight: "weights"}).sqnr() > 27


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_runs_in_the_oldest_runtime(store, name):
    assert_runs_in_oldest(engine_of(store, *CHAINS[name]).emit())


@pytest.mark.parametrize("name", BREAKS)
def test_what_cannot_run_in_8_bits_runs_in_float(store, name):
    emitted = engine_of(store, *BREAKS[name]).emit()
    assert emitted.kernels["QLinearConv"] == 2
    assert emitted.sqnr() > 27


def test_an_add_of_convs_of_two_ranks_lines_up_their_last_axes(store):
    body = "a = Conv(x, w)  row = ReduceMean<axes=[2], keepdims=0>(x)  c = Conv(row, u)  h = Add(a, c)  y = Conv(h, v)"
    sizes = np.float32([0.1, 0.3, 1, 3])
    weights = {"w": normal(4, 4, 1, 1) * sizes[:, None, None, None], "u": normal(4, 4, 1) * sizes[:, None, None]}
    model = graph_of((4, 4, 4), body, v=normal(4, 4, 1, 1) / sizes[:, None, None], **weights)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    engine = Engine(store, model, normal(64, 4, 4, 4))
    assert engine.emit().sqnr({"x": engine.data["x"][:1]}) > 22


@pytest.mark.parametrize("target", ["ort-cpu", "tensorrt"])
@pytest.mark.parametrize(("clamp", "high"), [("Relu(a)", np.inf), ("Clip(a, zero, six)", 6)])
def test_a_clamp_holds_on_inputs_far_outside_the_range(store, target, clamp, high):
    body = f"a = Conv(x, w, b)  y = {clamp}"
    engine = Engine(store, graph_of((4, 6, 6), body, **WEIGHTS), uneven(24, 4, 6, 6, axis=1), target=target)
    [result] = engine.emit().run({"x": 50 * normal(8, 4, 6, 6)})
    assert result.min() == 0
    assert result.max() <= high * 1.005


@pytest.mark.parametrize("precision", ["weights", "float"])
def test_the_runtime_does_not_quantize_a_float_conv_between_integer_ones(store, precision):
    model = graph_of((8, 4, 4), "a = Conv(x, w)  h = Conv(a, u)  y = Conv(h, v)", **dict.fromkeys("wuv", (8, 8, 1, 1)))
    emitted = Engine(store, model, normal(24, 8, 4, 4), channel_factors=False, channel_shifts=False).emit(u=precision)
    assert (emitted.kernels["QLinearConv"], emitted.kernels["Conv"] + emitted.kernels["FusedConv"]) == (2, 1)
    assert [layer.integer_kernel for layer in emitted.coverage.layers] == [True, False, True]
    assert emitted.agreement() > 45


def test_one_tensor_is_quantized_once_for_two_convs(store):
    model = graph_of((4, 6, 6), f"a = Conv<pads=[1,1,1,1]>(x, w)  {SECOND}  y = Mul(a, c)", **WEIGHTS)
    emitted = Engine(store, model, normal(24, 4, 6, 6)).emit()
    assert operators(emitted.model)["QuantizeLinear"] == 1
    assert emitted.sqnr() > 27


def test_an_excluded_add_runs_in_float(store):
    emitted = engine_of(store, *CHAINS["Add"], exclude=["h"]).emit()
    assert (emitted.kernels["QLinearConv"], emitted.kernels["QLinearAdd"]) == (3, 0)


def test_boxes_and_scores_of_a_detector_do_not_share_a_scale(store):
    body = f"""
        a = Conv<pads=[1,1,1,1]>(x, w)   {SECOND}   scores = Sigmoid(c)
        s = Sigmoid(a)   boxes = Mul(s, pixels)   y = Concat<axis=1>(boxes, scores)
    """
    engine = Engine(store, graph_of((4, 6, 6), body, pixels=640.0, **WEIGHTS), normal(24, 4, 6, 6))
    got, expected = (engine.emit(precision).run(engine.data)[0][:, 8:] for precision in ("static", "weights"))
    np.testing.assert_allclose(got, expected, atol=0.03)


def test_the_runtime_does_not_move_quantization_before_a_float_max_pool(store):
    emitted = engine_of(store, *CHAINS["MaxPool"], channel_factors=False, channel_shifts=False).emit(w="float")
    [pool] = (node for node in optimized_graph(store, emitted.ref).graph if node.op_type == "MaxPool")
    assert pool.inputs[0].producer().op_type == "Conv"
    assert emitted.sqnr() > 27


def test_a_rule_is_all_that_a_new_chain_op_needs(store, monkeypatch):
    monkeypatch.setitem(RULES, "sigmoid", Rule(("Sigmoid",), "mixed", rescales=True))
    monkeypatch.setitem(RULES, "mul", Rule(("Mul",), "mixed", reads="all", rescales=True))
    emitted = engine_of(store, f"{SECOND}  s = Sigmoid(c)  h = Mul(a, s)", 8, {}).emit()
    assert [emitted.kernels[op] for op in ("QuantizeLinear", "QLinearSigmoid", "QLinearMul")] == [1, 1, 1]
    assert emitted.sqnr() > 27


@pytest.mark.parametrize("activation", ["s = Sigmoid(a)  h = Mul(a, s)", "h = HardSwish(a)"])
def test_channel_factors_pass_through_a_gated_activation(store, activation):
    sizes = np.geomspace(1, 100, 8, dtype=np.float32)[:, None, None]
    weights = {"w": normal(8, 4, 1, 1, seed=1) * sizes[:, None], "v": normal(4, 8, 1, 1, seed=2) / sizes}
    model, data = graph_of((4, 6, 6), f"a = Conv(x, w)  {activation}  y = Conv(h, v)", **weights), normal(24, 4, 6, 6)
    emitted, flat = (Engine(store, model, data, channel_factors=wanted).emit() for wanted in (True, False))
    assert (emitted.kernels["QLinearMul"], emitted.kernels["QuantizeLinear"]) == (1, 1)
    assert emitted.sqnr() > max(30, flat.sqnr() + 10)
    assert_runs_in_oldest(emitted)


def test_a_silu_of_even_channels_does_without_the_kernel_that_factors_take(store):
    weights = {"w": np.tile(np.eye(4, dtype=np.float32), (2, 1))[:, :, None, None], "v": (4, 8, 1, 1)}
    model = graph_of((4, 6, 6), "a = Conv(x, w)  s = Sigmoid(a)  h = Mul(a, s)  y = Conv(h, v)", **weights)
    emitted = Engine(store, model, normal(24, 4, 6, 6)).emit()
    assert (emitted.kernels["QLinearConv"], emitted.kernels["QLinearSigmoid"]) == (2, 1)


@pytest.mark.parametrize("tail", ["h = Clip(a, zero, six)", f"{SECOND}  s = Add(a, c)  h = Relu(s)"])
def test_a_chain_ends_after_the_global_pool(store, tail):
    body = f"a = Conv<pads=[1,1,1,1]>(x, w, b)  {tail}  y = GlobalAveragePool(h)"
    emitted = Engine(store, graph_of((4, 6, 6), body, **WEIGHTS), 2 * normal(24, 4, 6, 6)).emit()
    assert (emitted.kernels["QLinearGlobalAveragePool"], emitted.kernels["DequantizeLinear"]) == (1, 1)
    assert emitted.kernels["QLinearAdd"] == ("Add" in tail)
    assert emitted.sqnr() > 35
    assert_runs_in_oldest(emitted)
