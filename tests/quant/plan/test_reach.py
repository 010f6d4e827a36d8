import numpy as np
import pytest
from support.graphs import after_passes, load, model_of

from calibrant.config.quantization import LayerOptions
from calibrant.errors import InputError
from calibrant.graph.scopes import walk
from calibrant.quant.plan.step import plan_layers
from calibrant.quant.spec.plan import Plan
from calibrant.store.graphs import get_graph, put_graph


def graph(store, body, kind="float", **constants):
    text = f"g ({kind}[n, 8] x) => ({kind}[n, ?] y) {{ {body} }}"
    return after_passes(store, load(store, model_of(text, imports=', "ai.onnx.ml": 1', **constants)))


def plan(store, graph, least_share=0.5):
    return Plan.get(store, plan_layers(store, graph=graph, options=LayerOptions(), least_share=least_share))


def test_float64_weights_are_named(store):
    with pytest.raises(InputError, match=r"100% of its weights are in float64.*in float32"):
        plan(store, graph(store, "y = MatMul(x, w)", "double", w=np.ones((8, 8))))


def test_an_estimator_is_named(store):
    with pytest.raises(InputError, match="LinearRegressor has no INT8 form"):
        plan(store, graph(store, f"y = ai.onnx.ml.LinearRegressor<coefficients={[1.0] * 8}, intercepts=[0.0]>(x)"))


def test_too_few_weights_in_reach_are_refused_unless_the_gate_allows_it(store):
    hidden = graph(store, 'h = MatMul(x, w)  y = Einsum<equation="ab,bcd->ac">(h, v)', w=(8, 8), v=(8, 8, 3))
    with pytest.raises(InputError, match=r"75% of its weights are in Einsum nodes.*min_int8_share"):
        plan(store, hidden)
    assert len(plan(store, hidden, 0.2).layers) == 1
    # The runtime has NCHWc kernels only on some CPUs.
    model = get_graph(store, hidden)
    *_, node = walk(model.graph)
    node.domain, node.op_type = "com.microsoft.nchwc", "Conv"
    with pytest.raises(InputError, match=r"NCHWc.*ORT_ENABLE_EXTENDED"):
        plan(store, put_graph(store, model))
