import pytest
from support.graphs import model_of, operators, rewritten

from calibrant.runtime.ort import optimized_graph
from calibrant.store.graphs import put_graph


def norm(square, inverse, scaled="x"):
    text = f"""g (float[n, m, 8] x, float[n, m, 8] z) => (float[n, m, 8] y) {{
        s = {square}  mean = ReduceMean<axes=[-1]>(s)  e = Add(mean, epsilon)  {inverse}
        unit = Mul(i, {scaled})  y = Mul(gain, unit) }}"""
    return model_of(text, epsilon=1e-5, one=1.0, two=2.0, power=-0.5, gain=(8,))


@pytest.mark.parametrize("square", ["Pow(x, two)", "Mul(x, x)"])
@pytest.mark.parametrize(
    "inverse", ["r = Sqrt(e)  i = Div(one, r)", "r = Sqrt(e)  i = Reciprocal(r)", "i = Pow(e, power)"]
)
def test_every_spelling_runs_as_one_kernel(store, square, inverse):
    model = rewritten(store, norm(square, inverse), "fuse-rmsnorm")
    assert operators(optimized_graph(store, put_graph(store, model))) == {"SimplifiedLayerNormalization": 1}


def test_the_scaling_of_another_value_is_left(store):
    model = rewritten(store, norm("Mul(x, x)", "r = Sqrt(e)  i = Reciprocal(r)", scaled="z"), "fuse-rmsnorm")
    assert operators(model)["Reciprocal"] == 1
