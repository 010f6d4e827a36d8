"""In OpenVINO, a Conv writes 8 bits even where no Conv reads its result directly."""

import numpy as np
import pytest
from support.engine import Engine, decibels, graph_of, normal
from support.graphs import outputs_of

from calibrant.quant.emit import step
from calibrant.runtime.openvino import _compile

SIZES = np.geomspace(0.1, 3, 16, dtype=np.float32)[:, None, None, None]
WEIGHTS = {"w": normal(16, 16, 1, 1, seed=1) * SIZES, "u": normal(16, 16, 1, 1, seed=2) * SIZES[::-1], "b": (16,)}
POOL = "MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>"
# From `a` and `c` to `h`, and the channels of `h`.
MOVES = {
    "MaxPool": (f"h = {POOL}(a)", 16),
    "Resize": ('h = Resize(a, "", twice)', 16),
    "Concat of a pool": (f"p = {POOL}(c)  h = Concat<axis=1>(a, p)", 32),
}


def engine_of(store, body, channels=16):
    constants = {"v": (16, channels, 1, 1), "twice": np.float32([1, 1, 2, 2]), **WEIGHTS}
    model = graph_of((16, 6, 6), f"a = Conv(x, w, b)  c = Conv(x, u)  {body}", **constants)
    return Engine(store, model, 3 + normal(24, 16, 6, 6), target="openvino")


def float_convs(emitted):
    nodes = _compile(emitted.file, 1).get_runtime_model().get_ordered_ops()
    convs = (node for node in nodes if node.get_rt_info()["layerType"].astype(str) == "Convolution")
    return sum(node.get_output_element_type(0).is_real() for node in convs)


@pytest.mark.parametrize("name", MOVES)
def test_quantizing_before_a_move_changes_no_result(store, monkeypatch, name):
    between, channels = MOVES[name]
    engine = engine_of(store, f"{between}  y = Conv(h, v)", channels)
    early = engine.emit()
    monkeypatch.setattr(step, "hoist_quantization", lambda _: None)
    late = engine.emit()
    assert early.ref != late.ref
    assert decibels(*(outputs_of(each.file, engine.data)[0] for each in (early, late))) > 100
    assert float_convs(early) == 1
    assert early.sqnr() > 30


def test_a_move_that_is_read_in_float_too_stays_in_float(store):
    emitted = engine_of(store, f"h = {POOL}(a)  d = Conv(h, v)  y = Mul(d, h)").emit()
    [pool] = (node for node in emitted.model.graph if node.op_type == "MaxPool")
    assert pool.inputs[0].producer().op_type == "Conv"


def test_a_shortcut_writes_8_bits(store):
    emitted = engine_of(store, "s = Add(a, c)  h = Relu(s)  y = Conv(h, v)").emit()
    assert float_convs(emitted) == 1
    assert emitted.sqnr() > 30


def test_a_float_head_gets_unrounded_means_and_a_weight_without_factors(store):
    body = "a = Conv(x, w, b)  r = Relu(a)  p = GlobalAveragePool(r)  f = Flatten(p)  y = Gemm<transB=1>(f, head)"
    # Few pixels pass the Relu, so the means are small beside a pixel's step.
    model = graph_of((16, 7, 7), body, 2, w=normal(64, 16, 1, 1), b=np.full(64, -6, np.float32), head=(100, 64))
    engine = Engine(store, model, normal(64, 16, 7, 7), target="openvino-fp32")
    emitted = engine.emit(head="weights")
    [head] = (node for node in emitted.model.graph if node.op_type == "Gemm")
    assert engine.fitted.weights["head", "weights"].factors.size
    assert head.inputs[1].producer().op_type == "DequantizeLinear"
    assert emitted.agreement() > 35 and emitted.sqnr() > 25


@pytest.mark.parametrize("activation", ["h = Relu(a)", "s = Sigmoid(a)  h = Mul(a, s)"])
def test_a_conv_of_one_pixel_is_right_in_a_batch_of_one(store, activation):
    sizes = np.geomspace(0.01, 1, 40, dtype=np.float32)[:, None, None]
    weights = {"w": normal(40, 144, 1, 1) * sizes[:, None], "b": 30 * sizes.ravel(), "v": normal(16, 40, 1, 1) / sizes}
    model = graph_of((144, 1, 1), f"a = Conv(x, w, b)  {activation}  y = Conv(h, v)", **weights)
    engine = Engine(store, model, normal(128, 144, 1, 1), target="openvino")
    run, rows = engine.emit().run, engine.data["x"][:2]
    assert decibels(run({"x": rows[:1]})[0], run({"x": rows})[0][:1]) > 40
