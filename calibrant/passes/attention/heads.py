"""Tensors that are split into attention heads, seen through the Transposes and factors around them."""

from dataclasses import dataclass

import onnx_ir as ir

from calibrant.graph.constants import scalar_of
from calibrant.graph.edit import Cursor
from calibrant.graph.operators import RESHAPING, permutation_of
from calibrant.graph.scopes import operand, producer_of
from calibrant.graph.shapes.dims import Dim
from calibrant.graph.shapes.symbolic import Symbolic

AS_IT_IS, SWAPPED, TURNED = (0, 1, 2, 3), (0, 2, 1, 3), (0, 1, 3, 2)


@dataclass(frozen=True)
class Heads:
    """`factor * Transpose(value, order)` is `[batch, count, tokens, width]`."""

    value: ir.Value
    order: tuple[int, ...]
    factor: float
    batch: Dim
    count: int
    tokens: Dim
    width: int

    def split(self, write: Cursor) -> ir.Value:
        """`[batch, count, tokens, width]`, without the factor."""
        return _transposed(write, self.value, self.order)

    def joined(self, write: Cursor, known: Symbolic) -> ir.Value:
        """`[batch, tokens, count * width]`, without the factor."""
        reshape = producer_of(self.value, "Reshape") if self.order == SWAPPED else None
        if reshape is not None and known.dims(reshape.inputs[0]) == (self.batch, self.tokens, self.count * self.width):
            return operand(reshape)
        by_token = _transposed(write, self.value, tuple(self.order[axis] for axis in SWAPPED))
        return write("Reshape", by_token, [0, 0, self.count * self.width])


def heads_of(known: Symbolic, value: ir.Value, order: tuple[int, ...] = AS_IT_IS, factor: float = 1) -> Heads | None:
    """Where the heads of `Transpose(value, order)` come from."""
    dims = known.dims(value) or ()
    if len(dims) != 4 or value.dtype != ir.DataType.FLOAT:
        return None
    earlier = None
    if (node := producer_of(value, "Transpose")) is not None:
        earlier = heads_of(known, operand(node), tuple(permutation_of(node, 4)[axis] for axis in order), factor)
    elif (node := producer_of(value, "Mul", "Div")) is not None and (number := scalar_of(node.inputs[1])):
        earlier = heads_of(known, operand(node), order, factor * number if node.op_type == "Mul" else factor / number)
    batch, count, tokens, width = (dims[axis] for axis in order)
    if earlier is not None or not isinstance(count, int) or not isinstance(width, int):
        return earlier
    return Heads(value, order, factor, batch, count, tokens, width)


def unrepeated(known: Symbolic, heads: Heads) -> Heads:
    """The heads before each was repeated in place for a group of queries, or else these."""
    merge = producer_of(heads.value, "Reshape") if heads.order == AS_IT_IS else None
    repeat = None if merge is None else producer_of(merge.inputs[0], "Expand", "Tile")
    widen = None if repeat is None else producer_of(repeat.inputs[0], *RESHAPING)
    few = None if widen is None else heads_of(known, operand(widen), factor=heads.factor)
    if repeat is None or few is None or (few.batch, few.tokens, few.width) != (heads.batch, heads.tokens, heads.width):
        return heads
    shapes = [(few.batch, few.count, times, few.tokens, few.width) for times in (1, heads.count // few.count)]
    return few if [known.dims(repeat.inputs[0]), known.dims(repeat.outputs[0])] == shapes else heads


def _transposed(write: Cursor, value: ir.Value, order: tuple[int, ...]) -> ir.Value:
    return value if order == AS_IT_IS else write("Transpose", value, perm=list(order))
