"""Recognizes masked attention.

MatMul(queries, keys) -> scale -> Add(mask) or Where(mask) -> Softmax -> MatMul(values)
"""

import math
from dataclasses import dataclass

import onnx_ir as ir

from calibrant.graph.constants import constant_of, scalar_of
from calibrant.graph.operators import RESHAPING
from calibrant.graph.scopes import is_op, operand, producer_of, sole_reader, use_count

MOST_STEPS = 4
MOST_MOVES = 8
# Adding this to a score gives what putting it in the score's place does.
ABSORBING = -1e30
MOVING = (*RESHAPING, "Expand", "Gather", "Slice", "Tile", "Transpose")


@dataclass(frozen=True)
class Mask:
    tensor: ir.Value
    fill: tuple[float, float] | None = None
    """Where the tensor is a condition: what it amounts to adding when true, and when false."""

    def magnitude(self) -> float:
        """A bound on what it adds to a score or takes from it. Infinite if none is known."""
        return _magnitude(self.tensor, MOST_MOVES) if self.fill is None else max(map(abs, self.fill))


@dataclass(frozen=True)
class Attention:
    scores: ir.Node
    """The MatMul whose second input is the keys, one in each column."""
    masks: tuple[Mask, ...]
    """All that is added to the scores, position biases included."""
    scale: float
    """What the scores are multiplied by, before any mask."""
    context: ir.Node
    """The MatMul whose second input is the values, one in each row."""


def attention_at(softmax: ir.Node) -> Attention | None:
    """The attention around a node, if no other node reads its scores or its weights."""
    if not is_op(softmax, "Softmax") or softmax.attributes.get_int("axis", -1) not in (-1, 3):
        return None
    guard = nan_guard_of(softmax)
    weights = (guard or softmax).outputs[0]
    context, found = sole_reader(weights), _scores(operand(softmax), MOST_STEPS, scaled=False)
    if found is None or context is None or not is_op(context, "MatMul") or context.inputs[0] is not weights:
        return None
    return Attention(*found, context)


def nan_guard_of(softmax: ir.Node) -> ir.Node | None:
    """The Where of `Where(IsNaN(p), 0, p)`, with which exporters zero the weights of a fully masked query."""
    weights = softmax.outputs[0]
    if use_count(weights) != 2 or weights.is_graph_output():
        return None
    for where, index in weights.uses():
        test = producer_of(where.inputs[0], "IsNaN") if is_op(where, "Where") and index == 2 else None
        if test is not None and test.inputs[0] is weights and sole_reader(test.outputs[0]) is where:
            return where if scalar_of(where.inputs[1]) == 0 else None
    return None


def _magnitude(value: ir.Value | None, moves: int) -> float:
    if (array := constant_of(value)) is not None:
        return float(abs(array).max(initial=0))
    node = producer_of(value, "Where", *MOVING)
    if node is None or not moves:
        return math.inf
    sources = node.inputs[1:] if node.op_type == "Where" else node.inputs[:1]
    return max(_magnitude(source, moves - 1) for source in sources)


def _scores(value: ir.Value, steps: int, scaled: bool) -> tuple[ir.Node, tuple[Mask, ...], float] | None:
    node = producer_of(value, "MatMul", "Mul", "Div", "Add", "Where")
    if node is None or sole_reader(value) is None or steps < 0:
        return None
    if node.op_type == "MatMul":
        return node, (), 1.0
    if node.op_type in ("Mul", "Div"):
        number, found = scalar_of(node.inputs[1]), _scores(operand(node), steps - 1, scaled=True)
        if not number or found is None:
            return None
        return found[0], (), found[2] * number if node.op_type == "Mul" else found[2] / number
    # A mask that is scaled afterwards may be no mask at all.
    for index in () if scaled else (-2, -1):
        found, other = _scores(operand(node, index), steps - 1, scaled=False), operand(node, -3 - index)
        if found is not None and node.op_type == "Add":
            return found[0], (*found[1], Mask(other)), found[2]
        if found is not None and (fill := scalar_of(other)) is not None:
            return found[0], (*found[1], Mask(operand(node), (fill, 0) if index == -1 else (0, fill))), found[2]
    return None
