"""Makes one layer of the MatMuls that read one input, such as the query, key and value layers of attention.

x -> MatMul(W1) -> Add(b1),  x -> MatMul(W2) -> Add(b2)   =>   x -> MatMul([W1 W2]) -> Add([b1 b2]) -> Split
"""

from collections import defaultdict

import numpy as np
import onnx_ir as ir

from calibrant.graph.constants import constant_of, stored_constant, tensor_of
from calibrant.graph.edit import Editor
from calibrant.graph.operators import added_bias
from calibrant.graph.origins import inherit
from calibrant.graph.scopes import is_op, operand, scopes, use_count
from calibrant.store.objects import Store


def merge_matmuls(model: ir.Model, store: Store) -> None:
    editor = Editor(model)
    for graph in scopes(model.graph):
        readers: dict[ir.Value, list[ir.Node]] = defaultdict(list)
        for node in filter(has_own_weight, graph):
            readers[operand(node)].append(node)
        for layers in readers.values():
            if len(layers) > 1:
                _merge(editor, store, layers)


def has_own_weight(node: ir.Node) -> bool:
    weight = tensor_of(node.inputs[1]) if is_op(node, "MatMul") else None
    return weight is not None and len(weight.shape) == 2 and use_count(operand(node, 1)) == 1


def _merge(editor: Editor, store: Store, layers: list[ir.Node]) -> None:
    first, stem = layers[0], f"{layers[0].name}_merged"
    weights = [np.asarray(constant_of(layer.inputs[1])) for layer in layers]
    added = [added_bias(layer.outputs[0], weight.shape[1]) for layer, weight in zip(layers, weights, strict=True)]
    biases = [
        np.zeros_like(weight[0]) if bias is None else bias for (bias, _), weight in zip(added, weights, strict=True)
    ]
    weight = editor.constant(stored_constant(store, np.hstack(weights)), f"{stem}_weight")
    write = editor.before(first, stem)
    merged = write.node("MatMul", first.inputs[0], weight)
    inherit(merged, *layers)
    whole = merged.outputs[0]
    if (bias := np.hstack(biases)).any():
        whole = write("Add", whole, editor.constant(bias, f"{stem}_bias"))
    split = write.node("Split", whole, [len(bias) for bias in biases], outputs=len(layers), axis=-1)
    for (_, result), part in zip(added, split.outputs, strict=True):
        editor.take_over(result, part)
