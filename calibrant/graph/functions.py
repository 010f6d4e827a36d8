"""Inlines a model's local functions with onnx-ir, whose copies take their call's metadata, and so its origins."""

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from calibrant.errors import InputError
from calibrant.graph.edit import Editor
from calibrant.graph.scopes import defined_values, scopes, walk


def inline_calls(model: ir.Model) -> None:
    if not model.functions:
        return
    editor, stems = Editor(model), {}
    for function in model.functions.values():
        # The inliner refuses two versions of one opset, and would rename an argument that is returned as it is.
        for domain, version in function.opset_imports.items():
            function.opset_imports[domain] = model.opset_imports.setdefault(domain, version)
        for index, output in enumerate(function.outputs):
            if output.producer() is None or output in function.outputs[:index]:
                function.outputs[index] = editor.at_end(function.graph, output.name)("Identity", output)
        parts: dict[ir.Node | ir.Value, str | None] = {node: node.name or node.op_type for node in walk(function.graph)}
        stems[function] = parts | {
            value: value.name for body in scopes(function.graph) for value in defined_values(body)
        }
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        for call in walk(graph):
            # It also wants every output of a call, where ONNX lets the last ones be left out.
            if (called := model.functions.get(call.op_identifier())) is not None:
                call.resize_outputs(max(len(call.outputs), len(called.outputs)))

    def name_next_copy(function: ir.Function) -> bool:
        """The inliner's own names repeat in bodies, and take time quadratic in the calls."""
        for part, stem in stems[function].items():
            part.name = editor.namer.fresh(f"{function.name}/{stem}")
        return True

    try:
        InlinePass(name_next_copy)(model)
    except ValueError as error:
        raise InputError(f"A local function cannot be inlined: {error}. Export the model without functions.") from error
    model.functions.clear()
