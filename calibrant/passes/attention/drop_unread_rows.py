"""Computes only the row that is read, where a head takes one token of a sequence.

    x -> MatMul -> Gelu -> MatMul -> Gather(token 0)   becomes   x -> Gather(token 0) -> MatMul -> ... -> Gather

The axis stays, with length 1. Keys and values are read whole by attention, so the selection stops before them.
"""

import numpy as np
import onnx_ir as ir

from calibrant.graph.constants import constant_of
from calibrant.graph.edit import Editor
from calibrant.graph.operators import sliced_axes
from calibrant.graph.scopes import is_op, operand, scopes
from calibrant.graph.shapes.dims import constant_target, replaced
from calibrant.graph.shapes.inference import infer_shapes
from calibrant.graph.shapes.rows import Needs, Row, rows_needed, selected_row
from calibrant.graph.shapes.symbolic import Symbolic
from calibrant.store.objects import Store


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
        elif (selected := selected_row(node, known)) is not None:
            needs[node] = {0: selected}

    # The selection moves up only as far as it spares a matrix product.
    narrowed: set[ir.Node | None] = set()
    cuts: dict[tuple[ir.Value, Row], ir.Value] = {}
    for node in reversed(needs):
        follows = any(operand(node, index).producer() in narrowed for index in needs[node])
        if node in narrowable and (follows or is_op(node, "MatMul", "Gemm")):
            narrowed.add(node)
            if is_op(node, "Reshape"):
                target = _narrow_target(node, needs[node][0].axis, narrowable[node].axis, known)
                editor.rewire(node, 1, editor.integers(target or [], "row_shape"))
                node.attributes.pop("allowzero", None)
            for index, row in needs[node].items():
                value = operand(node, index)
                if value.producer() not in narrowed:
                    if (value, row) not in cuts:
                        cuts[value, row] = _cut(value, row, node, editor)
                    editor.rewire(node, index, cuts[value, row])
            node.outputs[0].shape = None
        elif follows:
            _select_first(node, needs[node][0].axis, len(known.dims(node.inputs[0]) or ()), editor)
    return bool(narrowed)


def _only_row_read(value: ir.Value, needs: dict[ir.Node, Needs]) -> Row | None:
    rows = {needs.get(reader, {}).get(index) for reader, index in value.uses()}
    return rows.pop() if len(rows) == 1 and not value.is_graph_output() else None


def _needs(node: ir.Node, row: Row, known: Symbolic) -> Needs | None:
    needs = rows_needed(node, row, known)
    if needs and is_op(node, "Reshape") and _narrow_target(node, needs[0].axis, row.axis, known) is None:
        return None
    return needs


def _narrow_target(reshape: ir.Node, source_axis: int, result_axis: int, known: Symbolic) -> list[int] | None:
    source, result = known.dims(reshape.inputs[0]) or (), known.dims(reshape.outputs[0]) or ()
    return constant_target(replaced(source, source_axis, 1), replaced(result, result_axis, 1))


def _cut(value: ir.Value, row: Row, reader: ir.Node, editor: Editor) -> ir.Value:
    stem = f"{value.name}_row"
    if (array := constant_of(value)) is not None:
        return editor.constant(array.take([row.position], row.axis), stem)
    return editor.before(reader, stem)("Gather", value, [row.position], axis=row.axis)


def _select_first(selector: ir.Node, axis: int, rank: int, editor: Editor) -> None:
    """The row that the Gather or Slice took is now the only one."""
    starts = constant_of(selector.inputs[1])
    assert starts is not None
    if selector.op_type == "Gather":
        editor.rewire(selector, 1, editor.constant(np.zeros_like(starts), "row_start"))
        return
    ends = np.array(constant_of(selector.inputs[2]))
    starts = np.array(starts)
    place = (sliced_axes(selector, rank) or []).index(axis)
    starts[place], ends[place] = 0, 1
    editor.rewire(selector, 1, editor.constant(starts, "row_start"))
    editor.rewire(selector, 2, editor.constant(ends, "row_end"))
