import numpy as np
import onnx_ir as ir
import pytest

from calibrant.graph.edit import MICROSOFT, Editor
from calibrant.graph.wiring_check import check_structure
from tests.support.graphs import model_of, outputs_of

X = np.array([[-1, 2], [3, -4]], np.float32)


def editing(opset=17):
    model = ir.from_proto(model_of("g (float[2, 2] x) => (float[] y) { a = Relu(x) y = Add(a, a) }", opset))
    return Editor(model), *model.graph


def result(editor):
    check_structure(editor.model)
    return outputs_of(ir.to_proto(editor.model), {"x": X})[0]


def test_a_contrib_operator_imports_its_domain():
    editor, relu, _ = editing()
    old = relu.outputs[0]
    editor.take_over(old, editor.before(relu)("QuickGelu", relu.inputs[0], domain=MICROSOFT, alpha=0.0))
    np.testing.assert_allclose(result(editor), X)
    assert editor.model.opset_imports[MICROSOFT] == 1
    assert [(node.op_type, node.outputs[0].name) for node in editor.model.graph] == [("QuickGelu", "a"), ("Add", "y")]


@pytest.mark.parametrize("opset", [17, 18])
@pytest.mark.parametrize(("op", "expected"), [("ReduceMax", np.max), ("ReduceSum", np.sum)])
def test_an_output_keeps_its_name_when_reduced(opset, op, expected):
    editor, _, add = editing(opset)
    old = add.outputs[0]
    old.shape = None
    editor.replace(old, editor.after(old).reduce(op, old, [0], keepdims=0))
    np.testing.assert_array_equal(result(editor), expected(2 * X.clip(0), axis=0))
    assert editor.model.graph.outputs[0].name == "y"


def test_a_run_of_nodes_may_read_what_it_replaces():
    editor, relu, _ = editing()
    old, write = relu.inputs[0], editor.after(relu.inputs[0])
    uses = old.uses()
    editor.replace(old, write("Sub", write("Mul", old, 3.0), old), uses=uses, rename=True)
    np.testing.assert_array_equal(result(editor), 4 * X.clip(0))
