import numpy as np
import onnx
import onnx_ir as ir
import pytest
from support.detectors import detector, scenes

from calibrant.passes.equivalence import guilty_pass
from calibrant.store.graphs import put_graph


@pytest.mark.parametrize("ending", ["topk", "padded", "apart"])
def test_a_pass_may_swap_detections_that_tie_but_not_move_them(store, ending):
    image = np.zeros_like(scenes(1)[0])
    image[0, 0, 8:16, 8:16] = image[0, 2, 40:48, 40:48] = 1

    def graph(favoured, **changes):
        model = detector(ending, **changes)
        bias = next(each for each in model.graph.initializer if each.name == "b")
        bias.CopyFrom(
            onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(bias) + 1e-4 * np.eye(7, dtype="f")[favoured], "b")
        )
        return put_graph(store, ir.from_proto(model))

    def guilty(rewritten):
        return guilty_pass(store, graph(4), [("rewrite", rewritten)], {"x": image})

    assert guilty(graph(6)) is None
    assert guilty(graph(6, shift=0.1)) == guilty(graph(6, bias=-9)) == guilty(graph(6, order=(1, 0, 2))) == "rewrite"
