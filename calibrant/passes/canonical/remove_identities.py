"""Removes nodes that return their input: Identity, Dropout, a Cast to the same type, adding zero and the like."""

import onnx_ir as ir

from calibrant.graph.constants import constant_of, scalar_of, tensor_of
from calibrant.graph.edit import Editor
from calibrant.graph.origins import inherit
from calibrant.graph.scopes import input_at, is_read, walk
from calibrant.store.objects import Store

NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}


def remove_identities(model: ir.Model, store: Store) -> None:
    editor = Editor(model)
    for node in walk(model.graph):
        source = passed_through(node)
        if source is None:
            continue
        if node.outputs[0].is_graph_output():
            producer = source.producer()
            # A graph's output needs a node of that graph to itself.
            if producer is None or producer.graph is not node.graph or source.is_graph_output():
                continue
            inherit(producer, node)
        editor.replace(node.outputs[0], source)
        editor.prune(node)


def passed_through(node: ir.Node) -> ir.Value | None:
    """The input that the node returns unchanged, if it does."""
    data = input_at(node, 0)
    if node.domain != "" or data is None:
        return None
    if node.op_type in NEUTRAL:
        other = node.inputs[1]
        if _is_neutral(node, other, data):
            return data
        return other if node.op_type in ("Add", "Mul") and _is_neutral(node, data, other) else None
    return data if _changes_nothing(node, data) else None


def _changes_nothing(node: ir.Node, data: ir.Value) -> bool:
    match node.op_type:
        case "Identity":
            return True
        case "Dropout":
            training = input_at(node, 2)
            return (training is None or scalar_of(training) == 0) and not any(map(is_read, node.outputs[1:]))
        case "Cast":
            return data.dtype == node.attributes.get_int("to")
        case "Concat" | "Sum" | "Mean" | "Max" | "Min":
            return len(node.inputs) == 1
        case "Transpose":
            order = node.attributes.get_ints("perm")
            return order is not None and list(order) == sorted(order)
        case "Pad":
            pads = constant_of(node.inputs[1])
            return pads is not None and not pads.any()
    return False


def _is_neutral(node: ir.Node, constant: ir.Value | None, data: ir.Value | None) -> bool:
    tensor = tensor_of(constant)
    if tensor is None or data is None or scalar_of(constant) != NEUTRAL[node.op_type]:
        return False
    # Broadcasting against a constant of higher rank would add axes.
    return len(tensor.shape) <= len(data.shape or ())
