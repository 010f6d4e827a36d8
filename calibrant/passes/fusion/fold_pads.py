"""Moves zero padding into the Conv that follows it, so that no float Pad breaks an integer chain."""

import numpy as np
import onnx_ir as ir

from calibrant.graph.constants import constant_of, scalar_of, tensor_of
from calibrant.graph.edit import Editor
from calibrant.graph.origins import inherit
from calibrant.graph.scopes import input_at, is_op, producer_of, walk
from calibrant.store.objects import Store


def fold_pads(model: ir.Model, store: Store) -> None:
    editor = Editor(model)
    for conv in walk(model.graph):
        if is_op(conv, "Conv") and conv.attributes.get_string("auto_pad", "NOTSET") in ("NOTSET", "VALID"):
            while (pad := producer_of(conv.inputs[0], "Pad")) is not None and _absorb(conv, pad):
                editor.prune(pad)


def _absorb(conv: ir.Node, pad: ir.Node) -> bool:
    weight, amounts, fill, axes = (
        tensor_of(conv.inputs[1]),
        constant_of(pad.inputs[1]),
        *(input_at(pad, i) for i in (2, 3)),
    )
    if weight is None or amounts is None or pad.attributes.get_string("mode", "constant") != "constant":
        return False
    if (fill is not None and scalar_of(fill) != 0) or (axes is not None and tensor_of(axes) is None):
        return False
    pads = np.zeros((2, len(weight.shape)), np.int64)
    pads[:, slice(None) if axes is None else constant_of(axes)] = amounts.reshape(2, -1)
    if pads[:, :2].any() or (pads < 0).any():
        return False
    total = pads[:, 2:].reshape(-1) + np.array(conv.attributes.get_ints("pads", [0]))
    conv.attributes.pop("auto_pad", None)
    conv.attributes.add(ir.AttrInt64s("pads", total.tolist()))
    inherit(conv, conv, pad)
    conv.replace_input_with(0, pad.inputs[0])
    return True
