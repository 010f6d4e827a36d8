"""Computes only the row that is read, where a head takes one token of a sequence.

    x -> MatMul -> Gelu -> MatMul -> Gather(token 0)   becomes   x -> Slice(token 0) -> MatMul -> ... -> Gather

The axis stays, with length 1. Keys and values are read whole by attention, so the selection stops before them.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from calibrant.graph.constants import constant_of
from calibrant.graph.dims import Dims, constant_target, replaced
from calibrant.graph.edit import Editor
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
from calibrant.graph.scopes import is_op, scopes
from calibrant.graph.shapes import infer_shapes
from calibrant.graph.symbolic import Symbolic
from calibrant.passes.rewiring import rewire
from calibrant.store.store import Store

END = np.iinfo(np.int64).max


class Row(NamedTuple):
    axis: int
    position: int


# The row that a node needs of each input, by the input's index. The other inputs are needed whole.
Needs = dict[int, Row]


def drop_unread_rows(model: ir.Model, store: Store) -> None:
    known, editor = Symbolic(model), Editor(model)
    changed = [_narrow_scope(graph, known, editor) for graph in scopes(model.graph)]
    if any(changed):
        infer_shapes(model)


def _narrow_scope(graph: ir.Graph, known: Symbolic, editor: Editor) -> bool:
    needs: dict[ir.Node, Needs] = {}
    narrowable: dict[ir.Node, Row] = {}
    for node in reversed(graph):
        if node.domain != "" or len(node.outputs) != 1 or not node.inputs:
            continue
        row = _only_row_read(node.outputs[0], needs)
        if row is not None and (found := _needs(node, row, known)) is not None:
            needs[node], narrowable[node] = found, row
        elif (selected := _selected_row(node, known)) is not None:
            needs[node] = {0: selected}

    # The selection moves up only as far as it spares a matrix product.
    narrowed: set[ir.Node | None] = set()
    cuts: dict[tuple[ir.Value, Row], ir.Value] = {}
    for node in reversed(needs):
        follows = any(_input(node, index).producer() in narrowed for index in needs[node])
        if node in narrowable and (follows or is_op(node, "MatMul", "Gemm")):
            narrowed.add(node)
            if is_op(node, "Reshape"):
                target = _narrow_target(node, needs[node][0].axis, narrowable[node].axis, known)
                rewire(editor, node, 1, editor.constant(np.array(target, np.int64), "row_shape"))
                node.attributes.pop("allowzero", None)
            for index, row in needs[node].items():
                value = _input(node, index)
                if value.producer() not in narrowed:
                    if (value, row) not in cuts:
                        cuts[value, row] = _cut(value, row, node, editor)
                    rewire(editor, node, index, cuts[value, row])
            node.outputs[0].shape = None
        elif follows:
            _select_first(node, needs[node][0].axis, len(known.dims(node.inputs[0]) or ()), editor)
    return bool(narrowed)


def _only_row_read(value: ir.Value, needs: dict[ir.Node, Needs]) -> Row | None:
    rows = {needs.get(reader, {}).get(index) for reader, index in value.uses()}
    return rows.pop() if len(rows) == 1 and not value.is_graph_output() else None


def _selected_row(node: ir.Node, known: Symbolic) -> Row | None:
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


def _needs(node: ir.Node, row: Row, known: Symbolic) -> Needs | None:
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
    if op == "Slice" and row.axis not in (sliced_axes(node, rank) or range(rank)):
        return {0: row}
    if op in (*REDUCING, "Squeeze") and (axes := axes_of(node, len(source))):
        kept = [axis for axis in range(len(source)) if rank == len(source) or axis not in axes]
        return None if kept[row.axis] in axes else {0: Row(kept[row.axis], row.position)}
    if op in ("Reshape", "Unsqueeze", "Flatten"):
        rows_before = known.algebra.product(result[: row.axis])
        for axis, dim in enumerate(source):
            if dim == result[row.axis] and known.algebra.product(source[:axis]) == rows_before:
                can = op != "Reshape" or _narrow_target(node, axis, row.axis, known) is not None
                return {0: Row(axis, row.position)} if can else None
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


def _narrow_target(reshape: ir.Node, source_axis: int, result_axis: int, known: Symbolic) -> list[int] | None:
    source, result = known.dims(reshape.inputs[0]) or (), known.dims(reshape.outputs[0]) or ()
    return constant_target(replaced(source, source_axis, 1), replaced(result, result_axis, 1))


def _cut(value: ir.Value, row: Row, reader: ir.Node, editor: Editor) -> ir.Value:
    stem = f"{value.name}_row"
    if (array := constant_of(value)) is not None:
        return editor.constant(array.take([row.position], row.axis), stem)
    return editor.add("Slice", [value, *_bounds(row, editor)], before=reader, stem=stem)


def _bounds(row: Row, editor: Editor) -> list[ir.Value]:
    numbers = {"start": row.position, "end": row.position + 1 or END, "axis": row.axis}
    return [editor.constant(np.array([number], np.int64), f"row_{name}") for name, number in numbers.items()]


def _select_first(selector: ir.Node, axis: int, rank: int, editor: Editor) -> None:
    """The row that the Gather or Slice took is now the only one."""
    starts = constant_of(selector.inputs[1])
    assert starts is not None
    if selector.op_type == "Gather":
        rewire(editor, selector, 1, editor.constant(np.zeros_like(starts), "row_start"))
        return
    ends = np.array(constant_of(selector.inputs[2]))
    starts = np.array(starts)
    place = (sliced_axes(selector, rank) or []).index(axis)
    starts[place], ends[place] = 0, 1
    rewire(editor, selector, 1, editor.constant(starts, "row_start"))
    rewire(editor, selector, 2, editor.constant(ends, "row_end"))


def _input(node: ir.Node, index: int) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value
