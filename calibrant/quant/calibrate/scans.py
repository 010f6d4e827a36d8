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
    write = editor.before(scan)
    trips = write("Gather", write("Shape", scan.inputs[states]), axes[0])
    step = ir.val(editor.namer.fresh("step"), ir.DataType.INT64, [])
    going = ir.val(editor.namer.fresh("going"), ir.DataType.BOOL, [])
    still_going = editor.at_end(body, "going")("Identity", going)
    still_going.type, still_going.shape = going.type, going.shape
    inside = editor.before(body[0], "scanned")
    backwards = inside("Sub", -1, step)
    slices = list(body.inputs[states:])
    for source, part, axis, reverse in zip(scan.inputs[states:], slices, axes, directions, strict=True):
        body.inputs.remove(part)
        editor.replace(part, inside("Gather", source, backwards if reverse else step, axis=axis), rename=True)
    body.inputs.insert(0, going)
    body.inputs.insert(0, step)
    body.outputs.insert(0, still_going)
    del scan.attributes["body"]
    loop = write.node("Loop", trips, True, *scan.inputs[:states], outputs=len(scan.outputs), body=body)
    stacked = len(scan.outputs) - states
    axes, directions = (
        [0] * states + _setting(scan, f"scan_output_{name}", stacked) for name in ("axes", "directions")
    )
    for old, new, axis, reverse in zip(scan.outputs, loop.outputs, axes, directions, strict=True):
        if reverse:
            new = write("Slice", new, [-1], [np.iinfo(np.int64).min], [0], [-1])
        if axis:
            # The rank need not be known: the iterations are taken apart, and stacked on the other axis.
            new = write("ConcatFromSequence", write("SplitToSequence", new, keepdims=0), axis=axis, new_axis=1)
        editor.replace(old, new, rename=True)
    editor.prune(scan)


def _setting(scan: ir.Node, name: str, count: int) -> list[int]:
    return list(scan.attributes.get_ints(name, [0] * count))
