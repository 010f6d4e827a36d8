"""Makes one kernel of block-wise layers that read the same input, as a query, a key and a value do.

For a single token, starting a kernel's threads takes about as long as a small layer. The weights stay apart in the
file, and ONNX Runtime joins them at load.
"""

from collections import defaultdict

import numpy as np
import onnx_ir as ir

from calibrant.graph.edit import MICROSOFT, Editor, Operand
from calibrant.graph.scopes import input_at, walk
from calibrant.quant.spec.tags import LAYER, tag_stack


def stack_siblings(editor: Editor) -> None:
    alike = defaultdict(list)
    for node in walk(editor.model.graph):
        if node.op_type == "MatMulNBits" and LAYER in node.metadata_props:
            alike[node.graph, node.inputs[0], node.attributes.get_int("bits")].append(node)
    for siblings in alike.values():
        if len(siblings) > 1:
            _stack(editor, siblings)


def _stack(editor: Editor, siblings: list[ir.Node]) -> None:
    first, sizes = siblings[0], [node.attributes.get_int("N", 0) for node in siblings]
    write = editor.before(first)
    operands: list[Operand] = [first.inputs[0]]
    for slot in range(1, max(len(node.inputs) for node in siblings)):
        parts = [input_at(node, slot) for node in siblings]
        # Only a bias can be missing from some.
        filled = (np.zeros(size) if part is None else part for part, size in zip(parts, sizes, strict=True))
        operands.append(write("Concat", *filled, axis=0) if any(parts) else None)
    attributes = {name: each.value for name, each in first.attributes.items()} | {"N": sum(sizes)}
    stack = write.node("MatMulNBits", *operands, domain=MICROSOFT, **attributes)
    tag_stack(stack, siblings)
    split = write.node("Split", stack.outputs[0], sizes, outputs=len(sizes), axis=-1)
    for node, part in zip(siblings, split.outputs, strict=True):
        editor.take_over(node.outputs[0], part)
