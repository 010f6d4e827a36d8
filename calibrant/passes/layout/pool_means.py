"""Spells the mean over a Conv's pixels, as in squeeze-excite, as GlobalAveragePool.

ONNX Runtime pools in the blocked layout of its Convs, and in 8 bits. For a ReduceMean it leaves both.
"""

import onnx_ir as ir

from calibrant.graph.edit import Editor
from calibrant.graph.operators import BROADCASTING, UNARY, axes_of
from calibrant.graph.scopes import is_op, operand, producer_of, walk
from calibrant.store.objects import Store

LONGEST_ACTIVATION = 4


def pool_means(model: ir.Model, store: Store) -> None:
    editor = Editor(model)
    for node in walk(model.graph):
        if is_op(node, "ReduceMean") and node.attributes.get_int("keepdims", 1) == 1:
            image = operand(node)
            is_image = len(image.shape or ()) == 4 and image.dtype == ir.DataType.FLOAT and _follows_conv(image)
            if is_image and sorted(axes_of(node, 4) or ()) == [2, 3]:
                axes = node.inputs[1:]
                node.op_type = "GlobalAveragePool"
                node.attributes.clear()
                node.resize_inputs(1)
                editor.release(*axes)


def _follows_conv(value: ir.Value | None, reach: int = LONGEST_ACTIVATION) -> bool:
    node = producer_of(value, *UNARY, *BROADCASTING) if reach else None
    sources = node.inputs if node else ()
    return producer_of(value, "Conv") is not None or any(_follows_conv(each, reach - 1) for each in sources)
