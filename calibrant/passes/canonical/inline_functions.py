"""Replaces each call of a local function by a copy of its nodes, so that every layer has its own statistics."""

from itertools import zip_longest

import onnx_ir as ir

from calibrant.graph.edit import Editor, detach
from calibrant.graph.origins import inherit
from calibrant.graph.scopes import defined_values, scopes, walk
from calibrant.store.objects import Store


def inline_functions(model: ir.Model, store: Store) -> None:
    if not model.functions:
        return
    editor = Editor(model)
    # The copy goes after the call, so the walk meets the calls in it too.
    for node in walk(model.graph):
        if (function := model.functions.get(node.op_identifier())) is not None:
            _inline(editor, node, function)
    model.functions.clear()


def _inline(editor: Editor, call: ir.Node, function: ir.Function) -> None:
    for domain, version in function.opset_imports.items():
        editor.model.opset_imports.setdefault(domain, version)
    copy = function.graph.clone()
    for node in walk(copy):
        _bind_attributes(node, call, function)
        node.name = editor.namer.fresh(f"{function.name}/{node.name or node.op_type}")
        inherit(node, call)
    for graph in scopes(copy):
        for value in list(defined_values(graph)):
            value.name = editor.namer.fresh(f"{function.name}/{value.name}")
    arguments = dict(zip_longest(copy.inputs, call.inputs))
    for parameter in copy.inputs:
        for reader, index in parameter.uses():
            reader.replace_input_with(index, arguments[parameter])
    results = [arguments.get(value) or value for value in copy.outputs]
    nodes = list(copy)
    copy.outputs.clear()
    copy.remove(nodes)
    call.append(nodes)
    for output, result in zip(call.outputs, results, strict=False):
        editor.replace(output, result)
    detach(call)


def _bind_attributes(node: ir.Node, call: ir.Node, function: ir.Function) -> None:
    for name, attribute in list(node.attributes.items()):
        if attribute.ref_attr_name is not None:
            given = call.attributes.get(attribute.ref_attr_name, function.attributes.get(attribute.ref_attr_name))
            if given is None or given.value is None:
                del node.attributes[name]
            elif given.type == ir.AttributeType.GRAPH:
                node.attributes[name] = ir.AttrGraph(name, given.as_graph().clone(allow_outer_scope_values=True))
            else:
                node.attributes[name] = ir.Attr(name, given.type, given.value)
