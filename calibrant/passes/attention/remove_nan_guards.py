"""Removes the test for NaN that exporters put after the Softmax of attention.

    Where(IsNaN(p), 0, p),  with p = Softmax(scores + mask)

It zeroes the weights of a query whose mask is minus infinity throughout. A finite mask has no such query. For any
other mask they are found once, in the mask, and their results are multiplied by zero.
"""

import numpy as np
import onnx_ir as ir

from calibrant.graph.edit import Editor
from calibrant.graph.scopes import is_op, operand, producer_of, walk
from calibrant.graph.shapes.inference import infer_shapes
from calibrant.passes.attention.pattern import Attention, attention_at, nan_guard_of
from calibrant.store.objects import Store

LARGEST_FLOAT = float(np.finfo(np.float32).max)
# A mask without hidden queries, and 0 for each that was hidden or else 1.
Unhidden = tuple[ir.Value, ir.Value]


def remove_nan_guards(model: ir.Model, store: Store) -> None:
    editor = Editor(model)
    unhidden: dict[tuple[ir.Value, ir.Graph | None], Unhidden] = {}
    for softmax in walk(model.graph):
        guard = nan_guard_of(softmax) if is_op(softmax, "Softmax") else None
        if guard is None or (attention := attention_at(softmax)) is None:
            continue
        if sum(mask.magnitude() for mask in attention.masks) > LARGEST_FLOAT:
            add, mask = producer_of(softmax.inputs[0], "Add"), attention.masks[0].tensor
            if add is None or len(attention.masks) > 1 or not mask.shape or mask.dtype != ir.DataType.FLOAT:
                continue
            if (mask, add.graph) not in unhidden:
                unhidden[mask, add.graph] = _unhide(editor, mask, add)
            _use(editor, attention, add, *unhidden[mask, add.graph])
        editor.replace(guard.outputs[0], operand(guard, 2))
        editor.prune(guard)
    if unhidden:
        infer_shapes(model)


def _unhide(editor: Editor, mask: ir.Value, before: ir.Node) -> Unhidden:
    write = editor.before(before, f"{mask.name}_visible")
    visible = write("Greater", write.reduce("ReduceMax", mask, [-1], keepdims=1), -np.inf)
    return write("Where", visible, mask, 0.0), write("Cast", visible, to=int(ir.DataType.FLOAT))


def _use(editor: Editor, attention: Attention, add: ir.Node, mask: ir.Value, factor: ir.Value) -> None:
    add.replace_input_with(list(add.inputs).index(attention.masks[0].tensor), mask)
    context = attention.context.outputs[0]
    editor.replace(context, editor.after(context, f"{context.name}_visible")("Mul", context, factor))
