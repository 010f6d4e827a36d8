"""ONNX Runtime's Attention, which holds the weights of queries, keys and values, as an exporter would write it."""

import numpy as np
import onnx_ir as ir

from calibrant.arrays import Array
from calibrant.graph.constants import constant_of, stored_constant
from calibrant.graph.scopes import input_at, operand
from calibrant.passes.lowering.cursor import Lowering
from calibrant.store.objects import Store

HEADS_FIRST = [0, 2, 1, 3]
FILTER = -10000.0


class PackedAttention:
    def __init__(self, store: Store) -> None:
        self._store = store
        # Layers share one mask, as `skip-padding` needs them to.
        self._masks: dict[object, ir.Value | None] = {}

    def expand(self, write: Lowering, node: ir.Node) -> list[ir.Value | None] | None:
        x, _, _, mask, past, added = (input_at(node, index) for index in range(6))
        weight, bias, flag = constant_of(node.inputs[1]), constant_of(input_at(node, 2)), node.attributes.get_int
        if weight is None or (bias is None and input_at(node, 2) is not None):
            return None
        if flag("do_rotary") or flag("past_present_share_buffer"):
            return None
        if mask is not None and len(write.known.dims(mask) or ()) not in (1, 2, 3):
            return None
        heads = flag("num_heads", 1)
        widths = node.attributes.get_ints("qkv_hidden_sizes") or [weight.shape[1] // 3] * 3
        parts = []
        for role, width, end in zip(("query", "key", "value"), widths, np.cumsum(widths), strict=True):
            part = write("MatMul", x, self._constant(write, weight[:, end - width : end], role))
            if bias is not None:
                part = write("Add", part, self._constant(write, bias[end - width : end], f"{role}_bias"))
            parts.append(write("Transpose", write("Reshape", part, [0, 0, heads, width // heads]), perm=HEADS_FIRST))
        queries, keys, values = parts
        if past is not None:
            keys, values = (write("Concat", write("Gather", past, at), parts[at + 1], axis=2) for at in (0, 1))
        scores = write("MatMul", queries, write("Transpose", keys, perm=[0, 1, 3, 2]))
        scores = write("Mul", scores, node.attributes.get_float("scale") or (widths[0] // heads) ** -0.5)
        for addend in filter(None, (self._mask(write, node), added)):
            scores = write("Add", scores, addend)
        context = write("Transpose", write("MatMul", write("Softmax", scores, axis=-1), values), perm=HEADS_FIRST)
        present = write("Concat", *(write("Unsqueeze", each, [0]) for each in (keys, values)), axis=0)
        return [write("Reshape", context, [0, 0, widths[2]]), present]

    def _constant(self, write: Lowering, array: Array, role: str) -> ir.Value:
        tensor = stored_constant(self._store, np.ascontiguousarray(array))
        return write.editor.constant(tensor, f"{write.stem}_{role}")

    def _mask(self, write: Lowering, node: ir.Node) -> ir.Value | None:
        x, mask, past = operand(node), input_at(node, 3), input_at(node, 4)
        fill, is_causal = (
            node.attributes.get_float("mask_filter_value", FILTER),
            node.attributes.get_int("unidirectional"),
        )
        if mask is None and not is_causal:
            return None
        key = mask, past, (write.known.dims(x) or (x,))[:2], fill, is_causal, write.graph
        if key not in self._masks:
            length = write("Gather", write("Shape", x), 1)
            start = 0 if past is None else write("Gather", write("Shape", past), 3)
            end = length if past is None else write("Add", start, length)
            places = write("Range", 0, end, 1)
            added = 0.0 if mask is None else write("Where", _visible(write, x, mask, places), 0.0, fill)
            if is_causal:
                is_later = write("Greater", places, write("Unsqueeze", write("Range", start, end, 1), [0, 1, 3]))
                added = write("Where", is_later, np.finfo(np.float32).min, added)
            self._masks[key] = write.constant(added)
        return self._masks[key]


def _visible(write: Lowering, x: ir.Value, mask: ir.Value, places: ir.Value) -> ir.Value:
    """`[batch, 1, 1 or queries, keys]`. A vector holds each row's end, and then perhaps each row's start."""
    rank = len(write.known.dims(mask) or ())
    if rank > 1:
        return write("Greater", write("Unsqueeze", mask, [1, 2] if rank == 2 else [1]), np.int32(0))
    bounds = write("Cast", mask, to=int(ir.DataType.INT64))
    if write.known.dims(mask) == (write.known.dims(x) or ())[:1]:
        return write("Less", places, write("Unsqueeze", bounds, [1, 2, 3]))
    table = write("Reshape", bounds, write("Concat", [-1], write("Shape", x, end=1), [1, 1, 1], axis=0))
    ends, starts = write("Gather", table, 0), write.reduce("ReduceSum", table, [0], keepdims=0)
    return write("And", write("Less", places, ends), write("GreaterOrEqual", places, write("Sub", starts, ends)))
