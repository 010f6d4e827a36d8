"""A merged decoder's two branches as the files that it was made of, with and without a past."""

import numpy as np
import onnx_ir as ir

from calibrant.arrays import Array
from calibrant.errors import CalibrantError
from calibrant.graph.edit import Editor, drop_if_unread
from calibrant.graph.scopes import is_op, is_read, walk
from calibrant.graph.signature import Port, Signature
from calibrant.records import Ref
from calibrant.store.graphs import put_graph
from calibrant.store.objects import Store

SWITCH, PAST = "use_cache_branch", "past_key_values"
LENGTH = 3


def branch_of(merged: ir.Model, signature: Signature) -> ir.Model:
    """A copy that has these inputs and outputs, and only the branch that they call for."""
    model = merged.clone()
    graph, editor = model.graph, Editor(model)
    inputs = {value.name: value for value in graph.inputs}
    for node in list(walk(graph)):
        if is_op(node, "If") and node.graph is not None and node.inputs[0] is inputs.get(SWITCH):
            _inline(editor, node, "then_branch" if _has_past(signature) else "else_branch")
    outputs = {value.name: value for value in graph.outputs}
    for side, values, ports in ((graph.outputs, outputs, signature.outputs), (graph.inputs, inputs, signature.inputs)):
        if missing := [port.name for port in ports if port.name not in values]:
            raise CalibrantError(f"The merged decoder has no {missing[0]!r}, which one of its branches' files has.")
        side.clear()
        for port in ports:
            values[port.name].shape = None if port.shape is None else ir.Shape(port.shape)
            side.append(values[port.name])
    editor.prune(*graph)
    for weight in list(graph.initializers.values()):
        drop_if_unread(weight)
    if unfed := [name for name, value in inputs.items() if is_read(value) and not value.is_graph_input()]:
        raise CalibrantError(f"A branch of the merged decoder reads {unfed[0]!r}, which that branch's file lacks.")
    return model


def is_branch(store: Store, merged: ir.Model, file: Ref, signature: Signature) -> bool:
    """Whether the file computes what its branch does. Tools simplify each file by itself, so nodes prove nothing."""
    from calibrant.graph.node_runner import open_plainly

    random = np.random.default_rng(0)
    try:
        feeds = {port.name: _feed(port, _has_past(signature), random) for port in signature.inputs}
        expected = open_plainly(store.path(file)).run(None, feeds)
        found = open_plainly(store.path(put_graph(store, branch_of(merged, signature)))).run(None, feeds)
    except OSError, MemoryError:
        raise
    except Exception:  # ONNX Runtime's errors share no base class.
        return False
    return all(
        one.shape == other.shape and np.allclose(one, other, rtol=0, atol=1e-4 * np.abs(other).max(initial=0))
        for one, other in zip(found, expected, strict=True)
    )


def _has_past(signature: Signature) -> bool:
    return any(port.name.startswith(PAST) for port in signature.inputs)


def _feed(port: Port, has_past: bool, random: np.random.Generator) -> Array:
    shape = [size if isinstance(size, int) else LENGTH for size in port.shape or ()]
    if has_past and port.name in ("input_ids", "position_ids", "cache_position", "inputs_embeds"):
        shape[min(len(shape), 2) - 1] = 1
    if "mask" in port.name:
        shape[-1] += has_past and "encoder" not in port.name
        return np.ones(shape, port.dtype)
    return (random.normal(size=shape) if "float" in port.dtype else random.integers(LENGTH, size=shape)).astype(
        port.dtype
    )


def _inline(editor: Editor, node: ir.Node, branch: str) -> None:
    body, graph = node.attributes[branch].as_graph(), node.graph
    assert graph is not None
    results, weights, nodes = [*body.outputs], [*body.initializers.values()], [*body]
    body.outputs.clear()
    body.initializers.clear()
    body.remove(nodes)
    for weight in weights:
        graph.initializers.add(weight)
    graph.insert_before(node, nodes)
    for output, result in zip(node.outputs, results, strict=True):
        editor.replace(output, result)
    editor.prune(node)
