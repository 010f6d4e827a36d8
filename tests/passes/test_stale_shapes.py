"""Static exports whose inputs alone were made dynamic afterwards."""

import onnx
import pytest
from support.engine import Engine, normal
from support.graphs import model_of

FLATTEN = "n = Shape <end = 1> (h)  target = Concat <axis = 0> (n, rest)  {} = Reshape (h, target)"
BODIES = {
    "output": "h = MatMul (x, w)  " + FLATTEN.format("y"),
    "inner": "h = MatMul (x, w)  " + FLATTEN.format("flat") + "  y = Relu (flat)",
    "contrib": "g = com.microsoft.Gelu (x)  h = MatMul (g, w)  " + FLATTEN.format("flat") + "  y = Relu (flat)",
}


@pytest.mark.parametrize("axes", ["batch, 4", "?, 4", "?, ?"])
@pytest.mark.parametrize("body", BODIES)
def test_the_result_runs_every_shape_that_the_source_runs(store, body, axes):
    text = f"g (float[{axes}, 64] x) => (float[1, 256] y) <int64[1] rest = {{-1}}> {{ {BODIES[body]} }}"
    model = model_of(text, w=(64, 64))
    model.opset_import.add(domain="com.microsoft", version=1)
    stale = {"g": (1, 4, 64), "h": (1, 4, 64), "flat": (1, 256)}
    for name in stale.keys() & {node.output[0] for node in model.graph.node}:
        model.graph.value_info.append(onnx.helper.make_tensor_value_info(name, 1, stale[name]))
    emitted = Engine(store, model, normal(32, 4, 64)).emit("dynamic")
    assert emitted.sqnr({"x": normal(3, 2 if axes == "?, ?" else 4, 64, seed=1)}) > 30
