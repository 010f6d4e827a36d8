"""Emitted files are valid ONNX, and load where Calibrant says that they do. Chain ops are in `test_chains.py`."""

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.engine import Engine, graph_of, normal, uneven
from support.graphs import ernie, ernie_rows, model_of, outputs_of
from support.oldest_runtime import assert_runs_in_oldest

from calibrant.graph.edit import Editor
from calibrant.targets.oldest_runtime import oldest_runtime
from calibrant.targets.ort_quirks import clip_bytes


def cnn(store, target="ort-cpu", **versions):
    body = """
        a = Conv<pads=[1,1,1,1]>(x, w, b)   r = Clip(a, zero, one)   c = Conv<group=8>(r, depthwise)   k = Relu(c)
        t = ConvTranspose<strides=[2,2]>(k, up)   p = GlobalAveragePool(t)   f = Flatten(p)   y = Gemm(f, head)
    """
    weights = {"w": (8, 4, 3, 3), "b": (8,), "depthwise": (8, 1, 3, 3), "up": (8, 8, 2, 2), "head": (8, 8)}
    model = graph_of((4, 6, 6), body, 2, zero=0.0, one=1.0, **weights, **versions)
    return Engine(store, model, uneven(32, 4, 6, 6, axis=1) / 20, target=target)


def encoder(store, target):
    return Engine(store, ernie(1), ernie_rows(32), target=target)


@pytest.mark.parametrize("make", [cnn, encoder])
@pytest.mark.parametrize("target", ["ort-cpu", "tensorrt"])
def test_each_precision_runs_in_the_oldest_runtime(store, make, target):
    engine = make(store, target)
    for precision in ("static", "weights", "dynamic")[: 3 if target == "ort-cpu" else 2]:
        assert_runs_in_oldest(engine.emit(precision))


def test_an_exporters_new_ir_version_does_not_keep_the_file_from_loading(store):
    assert_runs_in_oldest(cnn(store, opset=21, ir_version=13).emit())


@pytest.mark.parametrize(
    ("node", "versions"), [("Relu", {"opset": 22}), ("com.microsoft.Gelu", {"imports": ', "com.microsoft": 1'})]
)
def test_newer_operators_are_vouched_for_in_the_gates_runtime_alone(node, versions):
    needed = oldest_runtime(ir.from_proto(graph_of((4,), f"y = {node}(x)", **versions)))
    assert ort.__version__.startswith(f"{needed}.")


def test_each_scale_of_a_qlinearconv_has_its_zero_point(store):
    convs = [node for node in cnn(store).emit().model.graph if node.op_type == "QLinearConv"]
    shapes = [[tuple(node.inputs[slot].const_value.shape) for slot in (1, 2, 4, 5, 6, 7)] for node in convs]
    assert shapes == [[(), (), (8,), (8,), (), ()]] * 2


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.lists(st.tuples(*[st.sampled_from([0, 255]) | st.integers(0, 255)] * 2).map(sorted), min_size=1, max_size=3))
def test_bytes_are_clipped_exactly(bounds):
    low, high = np.uint8(bounds).T.squeeze()
    model = ir.from_proto(model_of("g (uint8[256, c] x) => (uint8[256, c] y) { y = Identity(x) }"))
    [node], x = model.graph, np.arange(256, dtype=np.uint8)[:, None].repeat(len(bounds), 1)
    node.replace_input_with(0, clip_bytes(Editor(model).before(node), node.inputs[0], low, high))
    np.testing.assert_array_equal(outputs_of(ir.to_proto(model), {"x": x})[0], x.clip(low, high))


@pytest.mark.parametrize(("groups", "shape", "axis"), [(1, (4, 6), 1), (2, (4, 3), 1), (4, (4, 1), 0)])
def test_tensorrt_gets_a_conv_transposes_scales_along_its_output_channels(store, groups, shape, axis):
    model = graph_of((4, 3, 3), f"y = ConvTranspose<group={groups}>(x, w)", w=(*shape, 2, 2))
    emitted = Engine(store, model, normal(16, 4, 3, 3), target="tensorrt").emit()
    [weight] = (node for node in emitted.model.graph if node.op_type == "DequantizeLinear")
    assert (weight.attributes.get_int("axis"), weight.inputs[1].const_value.size) == (axis, shape[axis])
    assert emitted.sqnr() > 35
