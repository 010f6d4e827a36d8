"""Removes the nodes, initializers and opset imports that no output depends on."""

import onnx_ir as ir

from calibrant.graph.edit import Editor, drop_if_unread
from calibrant.graph.scopes import is_op, is_read, scopes, walk
from calibrant.store.objects import Store


def remove_dead_code(model: ir.Model, store: Store) -> None:
    Editor(model).prune(*walk(model.graph))
    for graph in scopes(model.graph):
        for value in list(graph.initializers.values()):
            drop_if_unread(value)
    domains = {""}
    for node in walk(model.graph):
        domains.add(node.domain)
        # Runtimes compute these extra outputs if they are named, and then use a slower kernel.
        if is_op(node, "MaxPool", "LayerNormalization") and not any(map(is_read, node.outputs[1:])):
            node.resize_outputs(1)
    if not model.functions:
        for domain in model.opset_imports.keys() - domains:
            del model.opset_imports[domain]
