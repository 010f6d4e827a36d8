"""What each target's runtime asks of a graph."""

from functools import partial

import numpy as np
import pytest
import yaml
from support.engine import Engine, graph_of, normal
from support.graphs import ernie, ernie_rows, model_of, operators

from calibrant.errors import InputError
from calibrant.graph.scopes import is_op, walk
from calibrant.targets import table
from calibrant.targets.table import load_target


def residual_net(store, target):
    body = """
        a = Conv<pads=[1,1,1,1]>(x, stem, b)   r = Relu(a)   c = Conv<pads=[1,1,1,1], group=16>(r, depthwise, b)
        k = Relu(c)   d = Conv(k, pointwise, b)   s = Add(d, r)   h = Relu(s)   e = Conv(h, last, b)
        p = GlobalAveragePool(e)   f = Flatten(p)   logits = Gemm<transB=1>(f, head, b)   y = Softmax(logits)
    """
    weights = {"stem": (16, 3, 3, 3), "depthwise": (16, 1, 3, 3), "pointwise": (16, 16, 1, 1), "last": (16, 16, 1, 1)}
    model = graph_of((3, 6, 6), body, 2, head=normal(16, 16) / 20, b=(16,), **weights)
    return Engine(store, model, normal(32, 3, 6, 6), target=target)


def encoder(store, target, **settings):
    return Engine(store, ernie(1), ernie_rows(64), target=target, **settings)


@pytest.mark.parametrize("precision", ["static", "weights"])
@pytest.mark.parametrize("make", [residual_net, encoder])
def test_tensorrt_gets_symmetric_int8_and_float_biases(store, make, precision):
    engine = make(store, "tensorrt")
    emitted = engine.emit(precision)
    assert not {"QLinearConv", "MatMulInteger", "NonZero", "Compress"} & set(operators(emitted.model))
    for node in walk(emitted.model.graph):
        if is_op(node, "QuantizeLinear", "DequantizeLinear"):
            scale, zero_point = (value.const_value.numpy() for value in node.inputs[1:])
            assert (scale.dtype, zero_point.dtype, zero_point.any()) == (np.float32, np.int8, False)
            assert (scale > 0).all() and scale.shape == zero_point.shape
            assert scale.ndim == 0 or node.inputs[0].is_initializer()
        for value in filter(None, node.inputs):
            is_int8 = value.is_initializer() and value.const_value.dtype.name == "INT8"
            if is_int8 or is_op(value.producer(), "QuantizeLinear"):
                assert is_op(node, "QuantizeLinear", "DequantizeLinear"), node
    layers = {layer.node for layer in engine.planned.layers if layer.reads is not None and precision == "static"}
    for node in (node for node in emitted.model.graph if node.name in layers):
        assert [value.producer().op_type for value in node.inputs[:2]] == ["DequantizeLinear"] * 2
        assert all(bias.const_value.dtype.name == "FLOAT" for bias in node.inputs[2:])
    assert operators(emitted.model)["QuantizeLinear"] <= len(layers)
    assert "not run on TensorRT" in emitted.coverage.notes[0]
    assert emitted.sqnr() > 22


def test_tensorrt_s_skip_connection_reads_the_int8_copy(store):
    [add] = (node for node in residual_net(store, "tensorrt").emit().model.graph if node.op_type == "Add")
    assert [value.producer().op_type for value in add.inputs] == ["Conv", "DequantizeLinear"]


@pytest.mark.parametrize("opset", [17, 21])
def test_a_tensorrt_model_of_fixed_shapes_opens_in_onnx_runtime(store, opset):
    text = "g (float[1, 4, 8] x) => (float[1, 4, 8] y) { a = MatMul(x, w)  y = Add(a, b) }"
    engine = Engine(store, model_of(text, opset, w=(8, 8), b=(8,)), normal(32, 4, 8), target="tensorrt")
    assert engine.emit().sqnr({"x": engine.data["x"][:1]}) > 33


@pytest.mark.parametrize(("make", "count"), [(residual_net, 5), (encoder, 7)])
def test_openvino_compiles_each_static_layer_to_an_int8_kernel(store, make, count):
    pytest.importorskip("calibrant.runtime.openvino")
    engine = make(store, "openvino")
    for precision, kernels in (("static", count), ("weights", 0)):
        emitted = engine.emit(precision)
        assert sum(layer.integer_kernel for layer in emitted.coverage.layers) == kernels
        assert emitted.sqnr() > 22


@pytest.mark.parametrize("make", [residual_net, partial(encoder, skip=("fuse-rotary", "fuse-attention"))])
def test_ort_gets_standard_operators_but_for_fused_attention(store, make):
    emitted = make(store, "ort-cpu").emit()
    assert [each.domain for each in emitted.proto.opset_import] == [""]
    assert all(layer.integer_kernel == (layer.op != "Gather") for layer in emitted.coverage.layers)
    assert all(len(node.input) == 3 for node in emitted.proto.graph.node if node.op_type.endswith("uantizeLinear"))
    assert emitted.agreement() > 35


def test_an_unknown_target_is_refused_with_the_known_ones():
    with pytest.raises(InputError, match="openvino, openvino-fp32, ort-cpu, tensorrt"):
        load_target("tpu")


@pytest.mark.parametrize(
    ("base", "change", "cause"),
    [
        ("ort-cpu", {"runtime": "openvino"}, 'with operators, `runtime` .* not "openvino"'),
        ("ort-cpu", {"symmetric": True}, "with operators, `symmetric` .* not true"),
        ("ort-cpu", {"integer_chains": False}, "with operators, `integer_chains` .* not false"),
        ("ort-cpu", {"rungs": ["dynamic", "weights"]}, "needs static and weights"),
        ("ort-cpu", {"rungs": ["static"]}, "needs static and weights"),
        ("openvino", {"integer_chains": True}, "with qdq, `integer_chains` .* not true"),
        ("openvino", {"rungs": ["static", "dynamic", "weights"]}, 'with qdq, `rungs` .* not "dynamic"'),
        ("openvino", {"runtime": "tpu"}, '`runtime` .*onnxruntime.* not "tpu"'),
        ("openvino", {"spelling": "words"}, "operators or qdq, not words"),
        ("openvino", {"symetric": True}, "symetric: Extra"),
    ],
)
def test_a_table_that_cannot_work_is_refused(tmp_path, monkeypatch, base, change, cause):
    fields = load_target(base).model_dump(mode="json", by_alias=True, exclude={"name"})
    monkeypatch.setattr(table, "_TABLES", tmp_path)
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(fields))
    assert load_target("mine").spelling == fields["spelling"]
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(fields | change))
    with pytest.raises(InputError, match=f"target mine .*{cause}"):
        load_target("mine")
