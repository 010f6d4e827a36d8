"""Rewrites Scan as Loop for probing: a Scan can carry only tensors whose shape never changes."""

import numpy as np
import onnx_ir as ir

from calibrant.graph.edit import Editor
from calibrant.graph.scopes import is_op, walk


def scans_to_loops(editor: Editor) -> None:
    for node in [node for node in walk(editor.model.graph) if is_op(node, "Scan")]:
        _rewrite(editor, node)


def _rewrite(editor: Editor, scan: ir.Node) -> None:
    body, scanned = scan.attributes["body"].as_graph(), scan.attributes["num_scan_inputs"].as_int()
    states = len(scan.inputs) - scanned
    axes, directions = (_setting(scan, f"scan_input_{name}", scanned) for name in ("axes", "directions"))
    shape = editor.add("Shape", [scan.inputs[states]], before=scan)
    trips = editor.add("Gather", [shape, editor.constant(np.int64(axes[0]), "axis")], before=scan)
    step = ir.val(editor.namer.fresh("step"), ir.DataType.INT64, [])
    going = ir.val(editor.namer.fresh("going"), ir.DataType.BOOL, [])
    still_going = editor.add_node("Identity", [going], graph=body).outputs[0]
    still_going.type, still_going.shape = going.type, going.shape
    first = body[0]
    backwards = editor.add("Sub", [editor.constant(np.int64(-1), "last"), step], before=first)
    slices = list(body.inputs[states:])
    for source, part, axis, reverse in zip(scan.inputs[states:], slices, axes, directions, strict=True):
        gathered = editor.add("Gather", [source, backwards if reverse else step], before=first, axis=axis)
        _hand_over(editor, part, gathered)
        body.inputs.remove(part)
    body.inputs.insert(0, going)
    body.inputs.insert(0, step)
    body.outputs.insert(0, still_going)
    del scan.attributes["body"]
    inputs = [trips, editor.constant(np.True_, "go"), *scan.inputs[:states]]
    loop = editor.add_node("Loop", inputs, before=scan, outputs=len(scan.outputs), attributes={"body": body})
    stacked = len(scan.outputs) - states
    axes, directions = (
        [0] * states + _setting(scan, f"scan_output_{name}", stacked) for name in ("axes", "directions")
    )
    for old, new, axis, reverse in zip(scan.outputs, loop.outputs, axes, directions, strict=True):
        if reverse:
            limits = [editor.constant(np.array([bound]), "bound") for bound in (-1, np.iinfo(np.int64).min, 0, -1)]
            new = editor.add("Slice", [new, *limits], before=scan)
        if axis:
            # The rank need not be known: the iterations are taken apart, and stacked on the other axis.
            parts = editor.add("SplitToSequence", [new], before=scan, keepdims=0)
            new = editor.add("ConcatFromSequence", [parts], before=scan, axis=axis, new_axis=1)
        _hand_over(editor, old, new)
    assert scan.graph is not None
    scan.graph.remove(scan, safe=True)


def _setting(scan: ir.Node, name: str, count: int) -> list[int]:
    return list(scan.attributes.get_ints(name, [0] * count))


def _hand_over(editor: Editor, old: ir.Value, new: ir.Value) -> None:
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    new.name, new.type, new.shape = old.name or new.name, old.type, old.shape
    old.name = editor.namer.fresh("scanned")
