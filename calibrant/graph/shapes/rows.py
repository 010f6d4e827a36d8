"""Which rows of its inputs a node reads to make one row of its output."""

from typing import NamedTuple

import onnx_ir as ir

from calibrant.graph.operators import (
    BROADCASTING,
    REDUCING,
    SOFTMAXES,
    UNARY,
    axes_of,
    integers_of,
    permutation_of,
    sliced_axes,
    slices_of,
)
from calibrant.graph.scopes import is_op
from calibrant.graph.shapes.dims import Dims
from calibrant.graph.shapes.symbolic import Symbolic


class Row(NamedTuple):
    axis: int
    position: int


# The row that a node needs of each input, by the input's index. The other inputs are needed whole.
Needs = dict[int, Row]


def selected_row(node: ir.Node, known: Symbolic) -> Row | None:
    """The one row that a Gather or Slice takes, if there are others."""
    dims = known.dims(node.inputs[0]) if is_op(node, "Gather", "Slice") else None
    if not dims:
        return None
    if node.op_type == "Gather":
        positions = integers_of(node.inputs[1]) or []
        rows = [Row(node.attributes.get_int("axis", 0) % len(dims), positions[0])] if len(positions) == 1 else []
    else:
        cuts = slices_of(node, len(dims)) or {}
        rows = [Row(axis, cut.start) for axis, cut in cuts.items() if _takes_one(cut, dims, axis)]
    for axis, position in rows:
        if isinstance(length := dims[axis], int) and length > 1 and -length <= position < length:
            return Row(axis, position % length)
        if not isinstance(length, int):
            return Row(axis, position) if node.op_type == "Gather" or position in (0, -1) else None
    return None


def _takes_one(cut: slice, dims: Dims, axis: int) -> bool:
    if isinstance(length := dims[axis], int):
        return len(range(length)[cut]) == 1
    return bool((cut.start, cut.stop) == (0, 1) or (cut.start == -1 and cut.stop >= 2**31 - 1))


def rows_needed(node: ir.Node, row: Row, known: Symbolic) -> Needs | None:
    """What the node needs to make one row of its output. None if it cannot make that row alone."""
    source, result = known.dims(node.inputs[0]), known.dims(node.outputs[0])
    if source is None or result is None:
        return None
    op, rank = node.op_type, len(result)
    if op in UNARY:
        return {0: row}
    if op in BROADCASTING or (op == "LayerNormalization" and row.axis < node.attributes.get_int("axis", -1) % rank):
        return _broadcast_needs(node, row, known)
    if op in SOFTMAXES and row.axis != node.attributes.get_int("axis", -1) % rank:
        return {0: row}
    if op == "MatMul" and min(len(source), len(known.dims(node.inputs[1]) or ())) >= 2 and row.axis < rank - 1:
        is_batch_axis = row.axis < rank - 2
        return _broadcast_needs(node, row, known) if is_batch_axis else {0: Row(len(source) - 2, row.position)}
    if op == "Gemm" and row.axis == 0 and not node.attributes.get_int("transA"):
        bias = _broadcast_needs(node, row, known, first=2)
        return None if bias is None else {0: row, **bias}
    if op == "Transpose":
        return {0: Row(permutation_of(node, rank)[row.axis], row.position)}
    if op == "Concat" and row.axis != node.attributes.get_int("axis", 0) % rank:
        return dict.fromkeys(range(len(node.inputs)), row)
    if op == "Split" and row.axis != node.attributes.get_int("axis", 0) % rank:
        return {0: row}
    if op == "Slice" and row.axis not in (sliced_axes(node, rank) or range(rank)):
        return {0: row}
    if op in (*REDUCING, "Squeeze") and (axes := axes_of(node, len(source))):
        kept = [axis for axis in range(len(source)) if rank == len(source) or axis not in axes]
        return None if kept[row.axis] in axes else {0: Row(kept[row.axis], row.position)}
    if op in ("Reshape", "Unsqueeze", "Flatten"):
        rows_before = known.algebra.product(result[: row.axis])
        for axis, dim in enumerate(source):
            if dim == result[row.axis] and known.algebra.product(source[:axis]) == rows_before:
                return {0: Row(axis, row.position)}
    return None


def _broadcast_needs(node: ir.Node, row: Row, known: Symbolic, first: int = 0) -> Needs | None:
    result = known.dims(node.outputs[0]) or ()
    needs = {}
    for index, value in list(enumerate(node.inputs))[first:]:
        dims = () if value is None else known.dims(value)
        if dims is None:
            return None
        axis = row.axis - len(result) + len(dims)
        if axis < 0 or dims[axis] == 1:
            continue
        # A length that may turn out to be 1 has a first and a last row, but no other.
        if dims[axis] != result[row.axis] and row.position not in (0, -1):
            return None
        needs[index] = Row(axis, row.position)
    return needs
