import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support.engine import Engine, normal
from support.graphs import model_of, operators, rewritten

from calibrant.store.objects import Store

SIZES = dict(zip("abcdef", (3, 2, 4, 2, 5, 1), strict=True))


def einsum(equation, left, right, result, weight=1):
    """`weight` is the place of the constant operand, if there is one."""
    shapes = {name: tuple(SIZES[letter] for letter in term) for name, term in (("p", left), ("q", right))}
    constants = {} if weight is None else {"pq"[weight]: shapes.pop("pq"[weight])}
    inputs = ", ".join(f"float{list(shape)} {name}" for name, shape in shapes.items())
    output = f"float{[SIZES[letter] for letter in result] or ''} y"
    return model_of(f'g ({inputs}) => ({output}) {{ y = Einsum<equation="{equation}">(p, q) }}', **constants)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.data(), st.lists(st.sampled_from(["lr", "lo", "ro", "lro"]), max_size=5), st.sampled_from([0, 1, None]))
def test_any_product_keeps_its_result_and_shows_its_weight(tmp_path_factory, data, places, weight):
    store = Store(tmp_path_factory.mktemp("home"))
    places = dict(zip(SIZES, ["lr", *places], strict=False))
    left, right, result = (
        "".join(data.draw(st.permutations([letter for letter in places if side in places[letter]]))) for side in "lro"
    )
    assume(left and right)
    model = rewritten(store, einsum(f"{left},{right}->{result}", left, right, result, weight), "lower-einsum")
    assert weight is None or (operators(model)["MatMul"], operators(model)["Einsum"]) == (1, 0)


@pytest.mark.parametrize(
    ("equation", "terms", "is_lowered"),
    [
        ("...c, cde -> ...de", ("abc", "cde", "abde"), True),
        ("bc,ca", ("bc", "ca", "ab"), True),
        ("...c,ec", ("abc", "ec", "abe"), True),
        ("abb,bc->ac", ("abd", "bc", "ac"), False),
        ("abc,ce->ae", ("abc", "ce", "ae"), False),
        ("ac,ce->ae", ("ac", "fe", "ae"), False),
    ],
)
def test_ellipses_implicit_results_diagonals_sums_and_broadcasts(store, equation, terms, is_lowered):
    assert operators(rewritten(store, einsum(equation, *terms), "lower-einsum"))["Einsum"] == (not is_lowered)


def test_keras_attention_is_quantized_and_fused(store):
    heads = "".join(f'{p}0 = Einsum<equation="abc,cde->abde">(x, w{p})  {p} = Add({p}0, b{p}) ' for p in "qkv")
    model = model_of(
        f"""g (float[n, t, 32] x) => (float[n, t, 32] y) {{ {heads}
            scaled = Mul(q, scale)   scores = Einsum<equation="aecd,abcd->acbe">(k, scaled)   shares = Softmax(scores)
            mixed = Einsum<equation="acbe,aecd->abcd">(shares, v)   y = Einsum<equation="abcd,cde->abe">(mixed, wo)
        }}""",
        **{f"w{p}": (32, 4, 8) for p in "qkv"} | {f"b{p}": (4, 8) for p in "qkv"} | {"wo": (4, 8, 32), "scale": 0.1},
    )
    engine = Engine(store, model, normal(32, 6, 32))
    assert [layer.has_bias for layer in engine.planned.layers] == [True, True, True, False]
    emitted = engine.emit()
    assert emitted.kernels["MultiHeadAttention"] == 1 and emitted.sqnr() > 25
