"""Operators that can work on a tensor whose axes are in another order, and how each is respelled for it.

An order is given as the `perm` of the Transpose that restores the original: axis `i` now lies at `order[i]`.
"""

import numpy as np
import onnx_ir as ir

from calibrant.graph.edit import Editor
from calibrant.graph.operators import BROADCASTING, REDUCING, UNARY, axes_of, integers_of, measured_axes, sliced_axes
from calibrant.graph.scopes import input_at, is_op, operand

Order = tuple[int, ...]


def inverse(order: Order) -> Order:
    return tuple(np.argsort(order).tolist())


def rank_of(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


def layout_inputs(node: ir.Node) -> list[int]:
    """The inputs whose order of axes the node passes on to its outputs. Empty if it needs the original order."""
    rank = rank_of(node.outputs[0]) if node.domain == "" and node.outputs else None
    if rank is None or rank < 2:
        return []
    if is_op(node, *BROADCASTING, "Concat"):
        ranks = [rank_of(value) for value in node.inputs]
        # A single number broadcasts alike in any order.
        varied = [index for index, value in enumerate(node.inputs) if ranks[index] == rank or not _is_single(value)]
        return [] if None in ranks else varied
    passes_on = (
        is_op(node, *UNARY, "Split")
        or (is_op(node, "Slice") and sliced_axes(node, rank) is not None)
        or (is_op(node, "Pad") and integers_of(node.inputs[1]) is not None and input_at(node, 3) is None)
        or (is_op(node, *REDUCING) and _keeps_rank(node) and axes_of(node, rank) is not None)
    )
    return [0] if passes_on and rank_of(node.inputs[0]) == rank else []


def absorbs(node: ir.Node, order: Order) -> bool:
    """Whether the node, once respelled, gives the original result from a first input in that order."""
    if is_op(node, *REDUCING) and not _keeps_rank(node) and (axes := axes_of(node, len(order))):
        kept = [place for axis, place in enumerate(order) if axis not in axes]
        return kept == sorted(kept)
    return is_op(node, "Shape")


def respell(editor: Editor, node: ir.Node, order: Order) -> None:
    """Renumbers the axes that the node names."""
    rank, stem = len(order), f"{node.name}_axes"
    if is_op(node, "Concat", "Split"):
        node.attributes.add(ir.AttrInt64("axis", order[node.attributes.get_int("axis", 0)]))
    elif is_op(node, "Slice"):
        axes = np.array([order[axis] for axis in sliced_axes(node, rank) or ()])
        node.resize_inputs(max(len(node.inputs), 4))
        editor.rewire(
            node, 3, editor.constant(axes.astype((operand(node, 1).dtype or ir.DataType.INT64).numpy()), stem)
        )
    elif is_op(node, "Pad"):
        pads = np.array(integers_of(node.inputs[1])).reshape(2, rank)
        editor.rewire(node, 1, editor.integers(pads[:, inverse(order)].reshape(-1), stem))
    elif is_op(node, *REDUCING):
        reduced = sorted(order[axis] for axis in axes_of(node, rank) or ())
        if "axes" in node.attributes:
            node.attributes.add(ir.AttrInt64s("axes", reduced))
        else:
            editor.rewire(node, 1, editor.integers(reduced, stem))
    elif is_op(node, "Shape"):
        wanted = editor.integers(order[measured_axes(node)], stem)
        write = editor.before(node, stem)
        editor.take_over(node.outputs[0], write("Gather", write("Shape", *node.inputs), wanted))


def _keeps_rank(reduction: ir.Node) -> bool:
    return reduction.attributes.get_int("keepdims", 1) != 0


def _is_single(value: ir.Value | None) -> bool:
    return value is not None and value.shape is not None and all(dim == 1 for dim in value.shape)
