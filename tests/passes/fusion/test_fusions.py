"""The passes that make one node of several."""

import numpy as np
import pytest
from support.graphs import ernie, ernie_rows, model_of, operators, rewritten

from calibrant.graph.origins import origins_of

NUMBERS = {"half": 0.5, "one": 1.0, "two": 2.0, "three": 3.0, "six": 6.0, "zero": 0.0, "epsilon": 1e-5}
VARIANCE = (
    "m = ReduceMean<axes = [{0}]>(x)  d = Sub(x, m)  q = Pow(d, two)  v = ReduceMean<axes = [{0}]>(q) "
    "e = Add(v, epsilon)  s = Sqrt(e) "
)
NORM = {"gamma": (4,), "beta": (4,), "mean": (4,), "variance": np.float32([1, 2, 3, 4])}


def on_tokens(body, **constants):
    return model_of(f"g (float[n, 8, 8] x) => (float[n, 8, 8] y) {{ {body} }}", **NUMBERS, **constants)


def on_images(body, **constants):
    return model_of(f"g (float[n, 4, 4, 4] x) => (float[n, 4, ?, ?] y) {{ {body} }}", **constants)


@pytest.mark.parametrize(
    "ending",
    [
        "z = Div(d, s)  t = Mul(z, gamma)  y = Add(t, beta)",
        "y = Div(d, s)",
        "r = Reciprocal(s)  k = Mul(r, gamma)  a = Mul(x, k)  b = Mul(m, k)  c = Sub(beta, b)  y = Add(a, c)",
    ],
)
def test_layer_normalization_is_fused(store, ending):
    source = on_tokens(VARIANCE.format(-1) + ending, gamma=(8,), beta=(8,))
    assert operators(rewritten(store, source, "fuse-layernorm")) == {"LayerNormalization": 1}


def test_a_norm_over_a_middle_axis_is_left(store):
    source = on_tokens(VARIANCE.format(1) + "y = Div(d, s)")
    assert "LayerNormalization" not in operators(rewritten(store, source, "fuse-layernorm"))


@pytest.mark.parametrize(
    ("gate", "factor", "form"),
    [
        ("a = Div(x, k)  g = Erf(a)", 2**0.5, "none"),
        ("c = Pow(x, three)  d = Mul(c, small)  e = Add(x, d)  a = Mul(e, k)  g = Tanh(a)", 0.7978846, "tanh"),
        ("a = Div(x, k)  g = Erf(a)", 1.5, None),
    ],
)
def test_gelu_is_fused_by_what_it_computes(store, gate, factor, form):
    source = on_tokens(f"{gate}  p = Add(one, g)  h = Mul(x, half)  y = Mul(h, p)", k=factor, small=0.044715)
    model = rewritten(store, source, "fuse-gelu")
    assert [node.attributes.get_string("approximate") for node in model.graph] == ([form] if form else [None] * 5)
    assert model.opset_imports[""] == (20 if form else 17)


@pytest.mark.parametrize(
    ("body", "fused"),
    [
        ("a = Add(x, three)  c = Clip(a, zero, six)  m = Mul(x, c)  y = Div(m, six)", {"HardSwish": 1}),
        ("a = Add(x, three)  c = Clip(a, zero, six)  y = Div(c, six)", {"HardSigmoid": 1}),
        ("g = HardSigmoid<alpha = 0.16666667>(x)  y = Mul(g, x)", {"HardSwish": 1}),
        ("g = HardSigmoid(x)  y = Mul(g, x)", {"HardSigmoid": 1, "Mul": 1}),
    ],
)
def test_hard_activations_are_fused(store, body, fused):
    assert operators(rewritten(store, on_tokens(body), "fuse-hardswish")) == fused


@pytest.mark.parametrize(
    ("layer", "weight"),
    [("Conv", (4, 4, 3, 3)), ("Conv<group = 4>", (4, 1, 3, 3)), ("ConvTranspose<group = 2>", (4, 2, 2, 2))],
)
def test_batch_norm_folds_into_the_layer_which_keeps_its_name(store, layer, weight):
    body = f"a = {layer}(x, w)  [norm] b = BatchNormalization(a, gamma, beta, mean, variance)  y = Sub(shift, b)"
    [node] = rewritten(store, on_images(body, w=weight, shift=(4, 1, 1), **NORM), "fold-batchnorm").graph
    assert {"norm", "w"} <= set(origins_of(node))


def test_batch_norm_folds_into_a_gemm(store):
    text = """g (float[n, 3] x) => (float[n, 4] y) {
        a = Gemm<transB = 1, alpha = 2.0, beta = 0.5>(x, w, b)
        y = BatchNormalization(a, gamma, beta, mean, variance) }"""
    assert operators(rewritten(store, model_of(text, w=(4, 3), b=(4,), **NORM), "fold-batchnorm")) == {"Gemm": 1}


@pytest.mark.parametrize(
    "body",
    [
        "a = Conv(x, w)  b = BatchNormalization(a, gamma, beta, mean, variance)  y = Add(a, b)",
        "a = Conv(x, w)  b = BatchNormalization(a, gamma, beta, mean, variance)  y = Conv(b, w)",
        "a = Conv(x, w)  y = Mul(a, gamma)",
    ],
    ids=["result read twice", "shared weight", "scale along the width"],
)
def test_a_scale_that_cannot_be_folded_stays(store, body):
    found = operators(rewritten(store, on_images(body, w=(4, 4, 1, 1), **NORM), "fold-batchnorm"))
    assert found["BatchNormalization"] + found["Mul"] == 1


@pytest.mark.parametrize(("pad", "left"), [("Pad(x, p)", 0), ("Pad(x, p, one)", 1), ('Pad<mode = "edge">(x, p)', 1)])
def test_only_zero_padding_moves_into_a_conv(store, pad, left):
    body = f"a = {pad}  y = Conv<pads = [1, 0, 0, 0]>(a, w)"
    source = on_images(body, w=(4, 4, 3, 3), p=[0, 0, 1, 2, 0, 0, 0, 1], one=1.0)
    assert operators(rewritten(store, source, "fold-pads"))["Pad"] == left


def test_the_scale_of_attention_scores_moves_into_the_query_layer(store):
    assert "Div" not in operators(rewritten(store, ernie(), "fold-scales", ernie_rows(3)))


@pytest.mark.parametrize(
    "body", ["a = MatMul(x, w)  b = Mul(a, two)  y = Add(a, b)", "a = MatMul(x, w)  b = Mul(a, two)  y = MatMul(b, w)"]
)
def test_a_scale_stays_if_its_layer_or_weight_is_shared(store, body):
    assert operators(rewritten(store, on_tokens(body, w=(8, 8)), "fold-scales"))["Mul"] == 1


def test_query_key_and_value_layers_are_merged(store):
    model = rewritten(store, ernie(1, every_token=True), "merge-matmuls", ernie_rows(3))
    [split] = (node for node in model.graph if node.op_type == "Split")
    merged = split.inputs[0].producer().inputs[0].producer()
    assert merged.inputs[1].shape == (32, 96)
    assert {"wq0", "wk0", "wv0"} <= set(origins_of(merged))


def test_a_residual_add_is_spelled_as_sum_and_a_bias_is_not(store):
    body = "a = Add(x, b)  c = LayerNormalization(a, b)  d = Add(c, x)  y = LayerNormalization(d, b)"
    model = rewritten(store, on_tokens(body, b=(8,)), "unfuse-residuals")
    assert [node.op_type for node in model.graph][::2] == ["Add", "Sum"]
