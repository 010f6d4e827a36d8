"""Factors and shifts go into the constants of what makes a variable, and only where that changes nothing else."""

import numpy as np
import pytest
from onnx.numpy_helper import from_array, to_array
from support.engine import Engine, graph_of, normal, uneven
from support.graphs import ernie, ernie_rows, model_of, operators

SIZES = np.geomspace(0.05, 5, 16, dtype=np.float32)
# The layer `w` makes uneven channels and `v` evens them out, so each channel counts and a wrong factor shows.
DENSE = {
    "w": normal(16, 16, seed=1) * SIZES / 4,
    "b": np.resize(np.float32([4, -1, 2, -4]), 16) * SIZES,
    "v": normal(16, 16, seed=2) / SIZES[:, None],
    "u": normal(16, 16, seed=3) / 4,
    "c": normal(16, seed=4),
    "gain": SIZES,
}
CONV = {
    "w": DENSE["w"].T[..., None, None],
    "v": DENSE["v"].T[..., None, None],
    "u": DENSE["u"][..., None, None],
    "b": DENSE["b"],
    "c": DENSE["c"],
}
LAYER = "p = MatMul(x, w)  a = Add(p, b)"
ATTENTION = f"""{LAYER}
    parts = Reshape(a, split)   values = Transpose<perm=[0,2,1,3]>(parts)
    xs = Reshape(x, split)   q = Transpose<perm=[0,2,1,3]>(xs)   k = Transpose<perm=[0,2,3,1]>(xs)
    scores = MatMul(q, k)   attention = {{}}(scores)   mixed = MatMul(attention, values)
    back = Transpose<perm=[0,2,1,3]>(mixed)   h = Reshape(back, merge)   y = MatMul(h, v)
"""
HEADS = {"split": [0, 4, 2, 8], "merge": [0, 4, 16]}


def extra_operators(emitted):
    """What is still applied at run time on the way into the QuantizeLinear of `h`."""
    makers = (node.inputs[0].producer() for node in emitted.model.graph if node.op_type == "QuantizeLinear")
    return [each.op_type for each in makers if each and each.name.startswith("h/")]


@pytest.mark.parametrize(
    ("body", "constants", "shifts"),
    [
        ("p = MatMul(x, w)  h = Add(p, b)  y = MatMul(h, v)", {}, True),
        ("h = MatMul(x, w)  y = MatMul(h, v)", {}, True),
        ("h = LayerNormalization(x, gain, b)  y = MatMul(h, v)", {}, True),
        ("h = LayerNormalization(x, gain)  y = MatMul(h, v)", {}, True),
        ("h = RMSNormalization(x, gain)  y = MatMul(h, v)", {"opset": 23}, False),
        ("t = Tanh(x)  h = Mul(gain, t)  y = MatMul(h, v)", {}, False),
        (f"{LAYER}  h = Relu(a)  y = MatMul(h, v)", {}, False),
        (f"{LAYER}  h = LeakyRelu(a)  y = MatMul(h, v)", {}, False),
        (f"{LAYER}  g = Sigmoid(x)  h = Mul(g, a)  y = MatMul(h, v)", {}, False),
        (ATTENTION.format("Softmax"), HEADS, True),
        (ATTENTION.format("Softmax<axis=2>"), HEADS, False),
        (ATTENTION.format("Sigmoid"), HEADS, False),
    ],
    ids=[
        *("layer", "layer without bias", "norm", "norm without bias", "RMS norm", "Mul", "Relu", "LeakyRelu", "gate"),
        *("attention", "softmax over queries", "weights that do not sum to 1"),
    ],
)
def test_factors_fold_into_the_maker_at_each_of_its_precisions(store, body, constants, shifts):
    engine = Engine(store, graph_of((4, 16), body, **DENSE, **constants), normal(48, 4, 16), skip=["fold-scales"])
    variable = engine.planned.variables[engine.index("h")]
    assert (variable.free_factors, variable.free_shifts) == (True, shifts)
    assert engine.encoding("h").has_factors
    for precisions in ({}, {"w": "dynamic"}, {"w": "weights"}, {"w": "float"}, {"v": "dynamic"}):
        emitted = engine.emit(**precisions)
        assert emitted.sqnr() > 30
        assert "Mul" not in extra_operators(emitted)


@pytest.mark.parametrize(
    ("body", "constants"),
    [
        (ATTENTION.format("Softmax"), {"split": [0, 8, 2, 4], "merge": [0, 4, 16]}),
        (ATTENTION.format("Softmax"), {"split": [0, 2, 4, 8], "merge": [0, 4, 16]}),
        (ATTENTION.format("Softmax").replace("back = Transpose<perm=[0,2,1,3]>", "back = Neg"), HEADS),
        (f"{LAYER}  h = Mul(a, a)  y = MatMul(h, v)", {}),
        (f"{LAYER}  h = Relu(a)  m = MatMul(h, v)  y = Mul(m, a)", {}),
        ("p = MatMul(x, column)  g = Sigmoid(x)  s = Add(g, b)  h = Mul(p, s)  y = MatMul(h, v)", {"column": (16, 1)}),
        ("s = Add(x, b)  h = Mul(s, tokens)  y = MatMul(h, v)", {"tokens": (4, 1)}),
        ("h = LayerNormalization(x, gain, b)  m = MatMul(h, v)  y = Mul(m, h)", {}),
        ("h = LayerNormalization<axis=1>(x, plane)  y = MatMul(h, v)", {"plane": normal(4, 16) * SIZES}),
        ("s = ReduceMax<axes=[1]>(x)  h = LayerNormalization(x, gain, s)  y = MatMul(h, v)", {}),
        (f"{LAYER}  h = Clip(a, zero, six)  y = MatMul(h, v)", {"zero": 0.0, "six": 6.0}),
    ],
    ids=[
        *("heads of half a token", "heads of two tokens", "heads not turned back", "square", "second reader"),
        *(
            "gate of one channel",
            "factor for each token",
            "norm read twice",
            "norm of a plane",
            "computed bias",
            "Clip",
        ),
    ],
)
def test_look_alikes_keep_their_outputs(store, body, constants):
    engine = Engine(store, graph_of((4, 16), body, **DENSE, **constants), normal(48, 4, 16), skip=["fold-scales"])
    assert engine.emit().sqnr() > 25


def test_factors_fold_through_attention_on_packed_tokens(store):
    model = ernie()
    for tensor in model.graph.initializer:
        if tensor.name in ("wv0", "bv0", "wo0"):
            sizes = np.resize(SIZES, 32)
            array = to_array(tensor) * (1 / sizes[:, None] if tensor.name == "wo0" else sizes)
            tensor.CopyFrom(from_array(array, tensor.name))
    engine = Engine(store, model, ernie_rows(64))
    [output] = (layer for layer in engine.planned.layers if layer.weight == "wo0")
    emitted, variable = engine.emit(), engine.planned.variables[output.reads]
    assert operators(emitted.model)["NonZero"] == 1
    assert variable.free_factors and variable.free_shifts and engine.fitted.encodings[output.reads].has_factors
    assert engine.emit("weights", wo0="static", wv0="static").sqnr() > 25


def test_norms_that_share_constants_each_get_their_own(store):
    body = """
        h = LayerNormalization(x, gain, b)   m = MatMul(h, v)
        i = LayerNormalization(m, gain, b)   o = MatMul(i, u)   y = LayerNormalization(o, gain, b)
    """
    assert Engine(store, graph_of((4, 16), body, **DENSE), normal(48, 4, 16)).emit().sqnr() > 30


def test_a_variable_that_is_an_output_keeps_its_values(store):
    text = (
        "g (float[n, 16] x) => (float[n, 16] h, float[n, 16] y) { h = LayerNormalization(x, gain, b) y = MatMul(h, v) }"
    )
    assert Engine(store, model_of(text, **DENSE), normal(64, 16)).emit().sqnr() > 35


@pytest.mark.parametrize("precision", ["static", "dynamic", "weights", "float"])
def test_a_reader_in_float_sees_the_variable_unchanged(store, precision):
    body = "h = LayerNormalization(x, gain, b)  m = MatMul(h, v)  o = MatMul(h, u)  y = Mul(m, o)"
    engine = Engine(store, graph_of((4, 16), body, **DENSE), normal(48, 4, 16))
    assert engine.emit("dynamic" if precision == "dynamic" else "static", u=precision).sqnr() > 30


@pytest.mark.parametrize("precision", ["static", "dynamic", "weights", "float"])
def test_the_layer_on_a_skip_connection_gives_the_shifts_back(store, precision):
    body = """
        h = LayerNormalization(x, gain, b)   m = MatMul(h, v)   t = Tanh(m)
        p = MatMul(t, u)   o = Add(p, c)   y = Add(o, h)
    """
    engine = Engine(store, graph_of((4, 16), body, **DENSE | {"v": DENSE["v"] / 20}), normal(48, 4, 16))
    assert engine.encoding("h").has_shifts and engine.planned.variables[engine.index("h")].free_shifts
    assert engine.emit(u=precision).sqnr() > 40


@pytest.mark.parametrize("target", ["ort-cpu", "tensorrt"])
@pytest.mark.parametrize(
    "body",
    [
        "h = Conv(x, w, b)  y = Conv(h, v)",
        "a = Conv(x, w, b)  h = Relu(a)  y = Conv(h, v)",
        "a = Conv(x, w, b)  h = LeakyRelu(a)  y = Conv(h, v)",
        "a = Conv(x, w, b)  r = LeakyRelu(a)  h = MaxPool<kernel_shape=[2,2]>(r)  y = Conv(h, v)",
        "a = Conv(x, w, b)  h = Clip(a, zero, six)  y = Conv(h, v)",
        "h = Conv(x, w, b)  m = Conv(h, v)  t = Softsign(m)  o = Conv(t, u, c)  y = Add(o, h)",
    ],
    ids=["direct", "Relu", "LeakyRelu", "MaxPool", "Clip", "skip"],
)
def test_convs_keep_their_outputs_whichever_of_them_run_in_integers(store, body, target):
    model = graph_of((16, 4, 4), body, zero=0.0, six=6.0, **CONV)
    engine = Engine(store, model, normal(32, 16, 4, 4), target=target)
    for precisions in ({}, {"w": "weights"}, {"w": "float"}, {"v": "weights"}, {"u": "float"}):
        assert engine.emit(**precisions).sqnr() > 27, precisions


def test_factors_after_an_integer_conv_join_those_of_its_float_copy(store):
    model = graph_of((16, 4, 4), "a = Conv(x, w, b)  h = LeakyRelu(a)  y = Conv(h, v)", **CONV)
    engine = Engine(store, model, normal(32, 16, 4, 4))
    assert engine.encoding("h").has_factors
    assert "Mul" not in extra_operators(engine.emit())


@pytest.mark.parametrize("precision", ["static", "weights", "float"])
def test_a_gemm_takes_factors_beside_its_alpha_and_beta(store, precision):
    body = "h = Gemm<alpha=2.0, beta=0.5, transB=1>(x, turned, b)  y = MatMul(h, v)"
    engine = Engine(store, graph_of((16,), body, turned=DENSE["w"].T, **DENSE), normal(128, 16))
    assert engine.emit(turned=precision).sqnr() > 33


def test_an_input_is_normalized_at_run_time(store):
    emitted = Engine(store, graph_of((16,), "y = MatMul(x, v)", **DENSE), uneven(128, 16)).emit()
    assert operators(emitted.model)["Sub"] == 1
    assert emitted.sqnr() > 38
