"""A whole block of attention: from the heads of queries, keys and values to the joined heads of the result."""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from calibrant.graph.edit import Cursor
from calibrant.graph.operators import permutation_of
from calibrant.graph.scopes import is_op, operand, sole_reader, walk
from calibrant.graph.shapes.symbolic import Symbolic
from calibrant.passes.attention.heads import SWAPPED, TURNED, Heads, heads_of, unrepeated
from calibrant.passes.attention.pattern import ABSORBING, Attention, Mask, attention_at, nan_guard_of


@dataclass(frozen=True)
class Block:
    attention: Attention
    queries: Heads
    keys: Heads
    values: Heads
    visible: ir.Value | None
    """The `[batch, 1, queries, 1]` factor with which `remove-nan-guards` zeroes fully masked queries."""
    merge: ir.Node
    """The Reshape that makes the result, `[batch, queries, heads * width]`."""

    @property
    def group(self) -> int:
        """How many heads of queries share one of keys and values."""
        return self.queries.count // self.keys.count

    @property
    def scale(self) -> float:
        return self.attention.scale * self.queries.factor * self.keys.factor


def attention_blocks(model: ir.Model, place: Callable[[Block], ir.Node]) -> tuple[list[Block], Symbolic] | None:
    """In the order of their places, so that each can read what was written for those before it.

    None, at little cost, for a model without attention.
    """
    found = [each for node in walk(model.graph) if (each := attention_at(node)) and not nan_guard_of(node)]
    if not found:
        return None
    known = Symbolic(model)
    blocks = {place(block): block for attention in found if (block := _block(known, attention))}
    return [blocks[node] for node in walk(model.graph) if node in blocks], known


def summed_masks(write: Cursor, masks: tuple[Mask, ...]) -> ir.Value:
    addends = [
        each.tensor if each.fill is None else write("Where", each.tensor, *map(float, each.fill)) for each in masks
    ]
    return addends[0] if len(addends) == 1 else write("Sum", *addends)


def _block(known: Symbolic, attention: Attention) -> Block | None:
    queries = heads_of(known, operand(attention.scores))
    keys, values = heads_of(known, operand(attention.scores, 1), TURNED), heads_of(known, operand(attention.context, 1))
    ending = _ending(known, attention.context.outputs[0])
    if queries is None or keys is None or values is None or ending is None:
        return None
    if {keys.count, values.count} - {1, queries.count}:
        return None
    keys, values = unrepeated(known, keys), unrepeated(known, values)
    block = Block(attention, queries, keys, values, *ending)
    alike = len({(each.batch, each.width) for each in (queries, keys, values)}) == 1 and keys.count == values.count
    result = known.dims(block.merge.outputs[0]) or ()
    is_joined = result[::2] == (queries.batch, queries.count * queries.width) and len(result) == 3
    return (
        block if alike and is_joined and values.factor == 1 and block.scale and _can_add_masks(known, block) else None
    )


def _ending(known: Symbolic, context: ir.Value) -> tuple[ir.Value | None, ir.Node] | None:
    reader, visible = sole_reader(context), None
    if reader is not None and is_op(reader, "Mul") and reader.inputs[0] is context:
        visible, reader = operand(reader, 1), sole_reader(reader.outputs[0])
        if len(dims := known.dims(visible) or ()) != 4 or dims[1::2] != (1, 1):
            return None
    if reader is None or not is_op(reader, "Transpose") or permutation_of(reader, 4) != SWAPPED:
        return None
    merge = sole_reader(reader.outputs[0])
    return (visible, merge) if merge is not None and is_op(merge, "Reshape") else None


def _can_add_masks(known: Symbolic, block: Block) -> bool:
    for index, mask in enumerate(block.attention.masks):
        dims = known.dims(mask.tensor)
        if dims is None or len(dims) > 4 or (mask.fill and (index or min(mask.fill) > ABSORBING)):
            return False
        batch, heads = ((1,) * 4 + dims)[-4:-2]
        if batch not in (1, block.queries.batch) or (heads != 1 and (block.group > 1 or heads != block.queries.count)):
            return False
    return True
