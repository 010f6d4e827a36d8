"""Spells the residual Add before a LayerNormalization as Sum.

ONNX Runtime fuses Add and LayerNormalization into SkipLayerNormalization, whose CPU kernel takes about seven times
as long as the two. It leaves Sum alone. But Sum uses one thread, so an Add with other readers, which is not
fused anyway, stays.
"""

import onnx_ir as ir

from calibrant.graph.constants import tensor_of
from calibrant.graph.scopes import is_op, producer_of, sole_reader, walk
from calibrant.store.objects import Store


def unfuse_residuals(model: ir.Model, store: Store) -> None:
    for node in walk(model.graph):
        add = producer_of(node.inputs[0], "Add") if is_op(node, "LayerNormalization") else None
        # The Add of a bias belongs to the layer before it.
        if add is not None and sole_reader(add.outputs[0]) and not any(map(_is_bias, add.inputs)):
            add.op_type = "Sum"


def _is_bias(value: ir.Value | None) -> bool:
    tensor = tensor_of(value)
    return tensor is not None and len(tensor.shape) <= 1
