import pytest
from support.graphs import model_of, operators, rewritten


@pytest.mark.parametrize(
    ("mean", "opset", "pools"),
    [
        ("ReduceMean<axes=[2,3]>(h)", 17, 1),
        ("ReduceMean(h, last)", 18, 1),
        ("ReduceMean<axes=[1,2]>(h)", 17, 0),
        ("ReduceMean<axes=[2,3], keepdims=0>(h)", 17, 0),
        ("ReduceMean<axes=[2,3]>(x)", 17, 0),
    ],
)
def test_only_the_mean_of_a_convs_pixels_becomes_a_pool(store, mean, opset, pools):
    body = f"a = Conv(x, w)  s = Sigmoid(a)  h = Mul(a, s)  m = {mean}  y = Mul(h, m)"
    model = model_of(
        f"g (float[4, 4, 4, 4] x) => (float[4, 4, 4, 4] y) {{ {body} }}", opset, w=(4, 4, 1, 1), last=[-1, -2]
    )
    assert operators(rewritten(store, model, "pool-means"))["GlobalAveragePool"] == pools
