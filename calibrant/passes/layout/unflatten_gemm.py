"""Turns Reshape -> Gemm -> Reshape into MatMul and Add on the unflattened tensor, so that tokens keep their axis."""

import numpy as np
import onnx_ir as ir

from calibrant.graph.constants import constant_of, stored_constant, tensor_of
from calibrant.graph.edit import Editor
from calibrant.graph.origins import inherit
from calibrant.graph.scopes import input_at, is_op, producer_of, sole_reader, use_count, walk
from calibrant.graph.shapes.dims import constant_target
from calibrant.graph.shapes.inference import infer_shapes
from calibrant.graph.shapes.symbolic import Symbolic
from calibrant.store.objects import Store


def unflatten_gemm(model: ir.Model, store: Store) -> None:
    known, editor = Symbolic(model), Editor(model)
    changed = [_unflatten(node, known, editor, store) for node in walk(model.graph) if _is_plain_layer(node)]
    if any(changed):
        infer_shapes(model)


def _is_plain_layer(node: ir.Node) -> bool:
    if not is_op(node, "Gemm") or tensor_of(node.inputs[1]) is None:
        return False
    assert node.inputs[1] is not None
    attributes, bias = node.attributes, input_at(node, 2)
    return (
        not attributes.get_int("transA")
        and attributes.get_float("alpha", 1.0) == attributes.get_float("beta", 1.0) == 1.0
        and (bias is None or (bias.shape is not None and len(bias.shape) <= 1))
        # A shared weight would be stored twice, once in each layout.
        and (not attributes.get_int("transB") or use_count(node.inputs[1]) == 1)
    )


def _unflatten(gemm: ir.Node, known: Symbolic, editor: Editor, store: Store) -> bool:
    flatten, restore = producer_of(gemm.inputs[0], "Reshape", "Flatten"), sole_reader(gemm.outputs[0])
    if flatten is None or restore is None or not is_op(restore, "Reshape"):
        return False
    rows, weight, bias = flatten.inputs[0], gemm.inputs[1], input_at(gemm, 2)
    source, result, layout = known.dims(rows), known.dims(restore.outputs[0]), known.dims(weight)
    if source is None or result is None or layout is None or weight is None:
        return False
    transposed = gemm.attributes.get_int("transB")
    inner, outer = reversed(layout) if transposed else layout
    wanted = (*result[:-1], inner)
    target = constant_target(source, wanted)
    if len(result) < 3 or result[-1] != outer or target is None:
        return False

    if source != wanted:
        rows = editor.before(gemm, "Reshape")("Reshape", rows, target)
    if transposed:
        weight = editor.constant(stored_constant(store, np.asarray(constant_of(weight)).T), f"{weight.name}_transposed")
    layer = [editor.before(gemm).node("MatMul", rows, weight)]
    if bias is not None:
        layer.append(editor.before(gemm, f"{gemm.name}_biased").node("Add", layer[0].outputs[0], bias))
    for node in layer:
        inherit(node, gemm)
        known.visit(node)
    editor.replace(restore.outputs[0], layer[-1].outputs[0])
    editor.prune(restore)
    return True
