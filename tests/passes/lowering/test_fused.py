import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.engine import Engine, normal
from support.graphs import model_of, operators, rewritten

from calibrant.graph.scopes import walk
from calibrant.store.objects import Store

IMPORTS = ', "com.microsoft": 1'


def assert_expands(store, text, *feeds, tolerance=1e-4, **constants):
    model = rewritten(store, model_of(text, imports=IMPORTS, **constants), "expand-fused", *feeds, tolerance=tolerance)
    assert {node.domain for node in walk(model.graph)} == set(model.opset_imports) == {""}


@pytest.mark.parametrize(
    "activation",
    ["Relu", "Tanh", "Sigmoid", "LeakyRelu: 0.2", "Clip: -0.5, 0.75", "HardSigmoid: 0.3, 0.4"],
)
@pytest.mark.parametrize("addend", ["", ", z"])
def test_conv(store, activation, addend):
    name, _, numbers = activation.partition(":")
    attributes = f'activation="{name}", pads=[1,1,1,1], group=2' + f", activation_params=[{numbers}]" * bool(numbers)
    body = f"y = com.microsoft.FusedConv<{attributes}>(x, w, b{addend})"
    ports = "(float[n,4,5,5] x, float[n,6,5,5] z) => (float[n,6,5,5] y)"
    assert_expands(store, f"g {ports} {{ {body} }}", w=(6, 2, 3, 3), b=(6,))


@pytest.mark.parametrize(
    "node",
    [
        'FusedGemm<activation="Relu", transB=1, alpha=0.5, beta=2.0>(x, w, b)',
        'FusedGemm<activation="HardSigmoid", activation_alpha=0.3, activation_beta=0.1>(x, w)',
        'FusedGemm<activation="LeakyRelu", activation_alpha=0.3>(x, w, b)',
        *("Gelu(x)", "BiasGelu(x, b)", "FastGelu(x)", "FastGelu(x, b)", "QuickGelu(x)", "QuickGelu<alpha=1.0>(x)"),
        *("SkipLayerNormalization(x, x, b)", "SkipLayerNormalization<epsilon=0.1>(x, x, b, c, b)"),
        "TransposeMatMul<transB=1>(x, w)",
    ],
)
def test_dense_layers_activations_and_norms(store, node):
    text = f"g (float[n,4] x) => (float[n,4] y) {{ y = com.microsoft.{node} }}"
    assert_expands(store, text, w=(4, 4), b=(4,), c=np.float32([1, 2, 3, 4]))


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.tuples(*[st.integers(0, 1)] * 4), st.sampled_from([1.0, 0.25]), st.booleans())
def test_matmul(tmp_path_factory, flags, alpha, hides_rank):
    store = Store(tmp_path_factory.mktemp("home"))
    attributes = "transA={}, transB={}, transBatchA={}, transBatchB={}".format(*flags)
    first = "com.microsoft.Inverse" if hides_rank else "Relu"
    body = f"a = {first}(x)  y = com.microsoft.FusedMatMul<{attributes}, alpha={alpha}>(a, w)"
    model = model_of(f"g (float[3,3,3,3] x) => (float[3,3,3,3] y) {{ {body} }}", imports=IMPORTS, w=(3, 3, 3, 3))
    assert operators(rewritten(store, model, "expand-fused"))["MatMul"] == 1


MASKS = {
    "": None,
    "[n]": [7, 2],
    "[m]": [3, 7, 1, 2],
    "[k]": [1, 4],
    "[n,p]": [[0, 1, 1, 0, 1, 1, 1], [1, 1, 0, 0, 0, 0, 0]],
    "[n,1]": [[1], [1]],
    "[n,t,p]": np.random.default_rng(0).integers(0, 2, (2, 7, 7)) | np.eye(7, dtype=int),
}


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.sampled_from(list(MASKS)), st.booleans(), st.sampled_from(["", "past", "bias", "narrow"]), st.booleans())
def test_attention(tmp_path_factory, mask, is_causal, extra, is_scaled):
    store = Store(tmp_path_factory.mktemp("home"))
    tokens = 3 if extra == "past" else 7
    inputs, outputs, feeds = ["float[n,t,8] x"], ["float[n,t,v] y"], {"x": normal(2, tokens, 8)}
    if mask:
        inputs.append(f"int32{mask} mask")
        feeds["mask"] = np.int32(MASKS[mask])[:, -tokens:] if mask == "[n,t,p]" else np.int32(MASKS[mask])
    if extra == "past":
        inputs.append("float[2,n,2,s,4] past")
        outputs.append("float[2,n,2,p,4] present")
        feeds["past"] = normal(2, 2, 2, 4, 4)
    attributes = f"num_heads=2, unidirectional={int(is_causal)}" + ", scale=0.7, mask_filter_value=-50.0" * is_scaled
    attributes += ", qkv_hidden_sizes=[10,10,4]" * (extra == "narrow")
    operands = ", ".join(name if name in (*feeds, extra) else '""' for name in ("mask", "past", "bias"))
    body = f"y{', present' * (extra == 'past')} = com.microsoft.Attention<{attributes}>(x, w, b, {operands})"
    text = f"g ({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {body} }}"
    # A query that sees only masked keys has scores near -10,000, where FP32's steps are a thousandth.
    tolerance = 2e-3 if is_causal and mask in ("[m]", "[n,p]") else 1e-4
    assert_expands(store, text, feeds, tolerance=tolerance, w=(8, 24), b=(24,), bias=(1, 2, 7, 7))


@pytest.mark.parametrize(
    "operands",
    ["ids, kinds, w, p, s, g, b, mask", 'ids, "", w, p, "", g, b', "ids, kinds, w, p, s, g, b, mask, places"],
)
def test_embedding(store, operands):
    inputs = "int32[n,t] ids, int32[n,t] kinds, int32[n,t] mask, int32[1,t] places"
    body = f"y, lengths, total = com.microsoft.EmbedLayerNormalization<epsilon=0.001>({operands})"
    rows = {
        "ids": [[5, 1, 8], [2, 2, 0]],
        "kinds": [[0, 1, 1]] * 2,
        "mask": [[0, 1, 1], [1, 0, 0]],
        "places": [[2, 0, 3]],
    }
    assert_expands(
        store,
        f"g ({inputs}) => (float[n,t,4] y, int32[n] lengths, float[n,t,4] total) {{ {body} }}",
        {name: np.int32(each) for name, each in rows.items()},
        **{"w": (9, 4), "p": (5, 4), "s": (2, 4), "g": (4,), "b": (4,)},
    )


def test_an_optimized_encoder_is_quantized_and_its_attention_fused_again(store):
    layers = "".join(
        f"""a{at} = com.microsoft.Attention<num_heads=4>(h{at}, packed{at}, biases, lengths)
            o{at} = MatMul(a{at}, dense{at})
            h{at + 1} = com.microsoft.SkipLayerNormalization(h{at}, o{at}, gain, shift, shift) """
        for at in range(2)
    )
    model = model_of(
        f"""g (int32[n,t] ids, int32[n,t] mask) => (float[n,t,32] h2) {{
            h0, lengths = com.microsoft.EmbedLayerNormalization(ids, "", words, places, "", gain, shift, mask) {layers}
        }}""",
        imports=IMPORTS,
        **{"words": (50, 32), "places": (8, 32), "gain": (32,), "shift": (32,), "biases": (96,)},
        **{"packed0": (32, 96), "packed1": (32, 96), "dense0": (32, 32), "dense1": (32, 32)},
    )
    random = np.random.default_rng(0)
    mask = np.int32(np.arange(8) < random.integers(2, 9, (32, 1)))
    engine = Engine(store, model, {"ids": random.integers(0, 50, (32, 8), np.int32), "mask": mask})
    assert engine.planned.other_weights == 0
    assert all(layer.has_bias for layer in engine.planned.layers if layer.kind == "dense")
    emitted = engine.emit()
    assert emitted.kernels["MultiHeadAttention"] == 2 and emitted.sqnr() > 25
