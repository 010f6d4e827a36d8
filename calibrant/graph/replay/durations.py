"""Lets a model take another's durations.

A speech synthesizer predicts how long each phoneme lasts, and rounds that to frames. The least error can tip one of
them over. All later frames then move and meet other noise, which makes another utterance that is just as good.
"""

import onnx_ir as ir

from calibrant.graph.edit import Editor
from calibrant.graph.scopes import is_op, operand, values_read

ROUNDING = ("Ceil", "Floor", "Round")
# Parts of operators' names, so that the integer forms count too.
LAYERS = ("Conv", "MatMul", "Gemm", "Einsum", "LSTM", "GRU")
# By operator, the input whose contents set the length of its result.
LENGTH_INPUTS = {"Range": 1, "Expand": 1, "Tile": 1, "ConstantOfShape": 0}
# What these keep may be other things in another model.
SELECTING = ("NonMaxSuppression", "TopK")


def duration_node(model: ir.Model) -> ir.Node | None:
    """The one node that rounds what layers have computed, and so sets a length."""
    predicted, lengths = set[ir.Value](), set[ir.Value | None]()
    for node in model.graph:
        if is_op(node, *SELECTING):
            return None
        if _is_layer(node) or (_passes_contents(node) and not predicted.isdisjoint(values_read(node))):
            predicted.update(node.outputs)
    found = []
    for node in reversed(model.graph):
        if is_op(node, *LENGTH_INPUTS):
            lengths.add(node.inputs[LENGTH_INPUTS[node.op_type]])
        if lengths.isdisjoint(node.outputs):
            continue
        if is_op(node, *ROUNDING) and node.inputs[0] in predicted:
            found.append(node)
        elif _passes_contents(node) and not _is_layer(node):
            lengths.update(node.inputs)
    return found[0] if len(found) == 1 else None


def take_durations(editor: Editor, node: ir.Node, given: ir.Value) -> ir.Value:
    """Makes the node round the vector `given` instead, unless that is empty. Gives the model's own, in FP32."""
    write = editor.before(node, "durations")
    own = write("Cast", operand(node), to=int(ir.DataType.FLOAT))
    both = write("Concat", given, write("Reshape", own, [-1]), axis=0)
    first = write("Slice", both, [0], write("Reshape", write("Size", own), [1]))
    node.replace_input_with(0, write("CastLike", write("Reshape", first, write("Shape", own)), operand(node)))
    return own


def _is_layer(node: ir.Node) -> bool:
    return any(part in node.op_type for part in LAYERS)


def _passes_contents(node: ir.Node) -> bool:
    return not is_op(node, "Shape", "Size")
