"""Which layers are planned, and which are left out by name."""

import pytest
from support.engine import Engine, graph_of, normal
from support.graphs import ernie, ernie_rows, operators

from calibrant.errors import InputError

# Passes replace the first Gemm by a MatMul, fold the norm into the Conv, and fold the Transpose into its weight.
BODY = """
    ["stem"] c = Conv(x, filters)   ["norm"] n = BatchNormalization(c, ones, mean, mean, ones)
    t = Reshape(n, tokens)   f = Reshape(t, flat)   ["block.0/fc"] g = Gemm<transB=1>(f, first, bias)
    r = Reshape(g, tokens)   turned = Transpose(second)
    ["block.1/fc"] m = MatMul(r, turned)   ["block.1/add"] y = Add(m, offset)
"""


def engine_of(store, *exclude):
    constants = {"filters": (4, 4, 1, 1), "mean": (4,), "first": (8, 8), "bias": (8,), "second": (6, 8), "offset": (6,)}
    model = graph_of((4, 2, 2), BODY, 3, ones=1 + abs(normal(4)), tokens=[-1, 2, 8], flat=[-1, 8], **constants)
    return Engine(store, model, normal(32, 4, 2, 2), exclude=exclude)


@pytest.mark.parametrize(
    ("name", "places"),
    [
        *((name, [0]) for name in ("stem", "norm", "filters")),
        *((name, [1]) for name in ("block.0/fc", "g", "first")),
        *((name, [2]) for name in ("second", "block.1/add", "y")),
        ("block.*/fc", [1, 2]),
    ],
)
def test_a_layer_is_excluded_by_any_of_its_names_in_the_source(store, name, places):
    engine = engine_of(store, name)
    emitted = engine.emit()
    expected = ["float" if place in places else "static" for place in range(3)]
    assert [layer.precision for layer in emitted.coverage.layers] == expected
    assert [layer.integer_kernel for layer in emitted.coverage.layers] == [
        precision == "static" for precision in expected
    ]
    for place in places:
        assert emitted.stored(engine.planned.layers[place].shape) == {"FLOAT": 1}
    assert emitted.sqnr() > 28


def test_a_name_that_matches_nothing_is_refused_with_the_nearest(store):
    with pytest.raises(InputError, match=r"'block\.0/fx' matches nothing.*'block\.0/fc'"):
        engine_of(store, "block.0/fx")


def test_excluding_everything_is_refused(store):
    with pytest.raises(InputError, match="every layer is excluded"):
        engine_of(store, "*")


def test_a_model_without_weights_is_refused(store):
    with pytest.raises(InputError, match="nothing to quantize"):
        Engine(store, graph_of((4,), "y = Relu(x)"), normal(4, 4))


def test_a_weight_that_one_layer_keeps_in_float_does_not_count_as_int8(store):
    model = graph_of((8,), "a = MatMul(x, w)  h = MatMul(a, w)  y = MatMul(h, v)", w=(8, 8), v=(8, 24))
    assert Engine(store, model, normal(32, 8), exclude=["a"]).emit().coverage.int8_weight_share == 0.75


@pytest.mark.parametrize(
    ("lowest", "masking"),
    [
        (float("-inf"), "Add(scaled{i}, bias)"),
        (-3.4028234e38, "Add(scaled{i}, bias)"),
        (float("-inf"), "Where(real, scaled{i}, lowest)"),
    ],
)
def test_only_the_inputs_of_a_transformer_s_weighted_layers_are_quantized(store, lowest, masking):
    engine = Engine(store, ernie(1, lowest=lowest, masking=masking), ernie_rows(64))
    emitted, dense = engine.emit(), [layer for layer in engine.planned.layers if layer.kind == "dense"]
    assert {variable.value for variable in engine.planned.variables} == {layer.input for layer in dense}
    assert operators(emitted.model)["QuantizeLinear"] == len(engine.planned.variables)
    assert emitted.kernels["MatMulIntegerToFloat"] == len(dense) == 7
    assert 0.8 < emitted.coverage.integer_multiply_share < 1
    assert emitted.sqnr() > 22
