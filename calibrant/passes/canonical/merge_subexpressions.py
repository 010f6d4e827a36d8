"""Computes and stores each thing once. A body reuses what an enclosing graph computed before it."""

from collections import ChainMap, defaultdict
from collections.abc import Hashable

import onnx_ir as ir

from calibrant.graph.constants import tensor_of
from calibrant.graph.edit import Editor, drop_if_unread
from calibrant.graph.origins import inherit
from calibrant.graph.scopes import bodies, is_pure, scopes
from calibrant.store.objects import Store


def merge_subexpressions(model: ir.Model, store: Store) -> None:
    editor = Editor(model)
    _share_weights(editor)
    twins: dict[ir.Node, list[ir.Node]] = defaultdict(list)
    _merge(editor, model.graph, ChainMap(), twins)
    for first, others in twins.items():
        inherit(first, first, *others)
    editor.prune(*(node for others in twins.values() for node in others))


def _share_weights(editor: Editor) -> None:
    """Equal large weights are one file in the store. They become one initializer, in a scope that all readers see."""
    main = editor.model.graph
    first_with: dict[Hashable, ir.Value] = {}
    for graph in scopes(main):
        for value in list(graph.initializers.values()):
            if not isinstance(value.const_value, ir.ExternalTensor) or value.is_graph_output():
                continue
            first = first_with.setdefault(_content(value), value)
            if first is value:
                continue
            if first.graph is not None and first.graph not in (graph, main):
                main.initializers.add(first.graph.initializers.pop(first.name or ""))
            editor.replace(value, first)
            drop_if_unread(value)


def _merge(
    editor: Editor, graph: ir.Graph, known: ChainMap[Hashable, ir.Node], twins: dict[ir.Node, list[ir.Node]]
) -> None:
    for node in graph:
        for body in bodies(node):
            _merge(editor, body, known.new_child(), twins)
        if not is_pure(node):
            continue
        first = known.setdefault(_computation(node), node)
        if first is not node and not any(value.is_graph_output() for value in node.outputs):
            twins[first].append(node)
            for old, new in zip(node.outputs, first.outputs, strict=True):
                editor.replace(old, new)


def _computation(node: ir.Node) -> Hashable:
    attributes = (ir.serde.serialize_attribute(node.attributes[name]) for name in sorted(node.attributes))
    return (
        node.op_type,
        tuple(map(_content, node.inputs)),
        tuple(attribute.SerializeToString(deterministic=True) for attribute in attributes),
        tuple(bool(value.name) for value in node.outputs),
    )


def _content(value: ir.Value | None) -> Hashable:
    """Equal for equal constants. Any other value is equal only to itself."""
    tensor = tensor_of(value)
    if tensor is None or tensor.dtype == ir.DataType.STRING:
        return value
    content = str(tensor.location) if isinstance(tensor, ir.ExternalTensor) else tensor.tobytes()
    return tensor.dtype, tuple(tensor.shape.numpy()), content
