"""Finds the values of a transformer that matter only at the tokens which attention or pooling reads."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from calibrant.graph.constants import scalar_of
from calibrant.graph.scopes import is_op, operand, producer_of, sole_reader
from calibrant.graph.shapes.dims import Dims
from calibrant.graph.shapes.rows import Needs, Row, rows_needed, selected_row
from calibrant.graph.shapes.symbolic import Symbolic
from calibrant.passes.attention.packing import MASKED_BY
from calibrant.passes.attention.pattern import ABSORBING, Mask, attention_at

Slot = tuple[ir.Node, int]


@dataclass(frozen=True)
class MaskedKeys:
    mask: Mask
    grid: Dims
    """The batch and the count of keys."""
    softmax: ir.Node
    scores: Slot
    """An input whose last axis is that of the keys, and which only reaches the Softmax."""
    context: ir.Node
    """The MatMul whose second input is the values."""


def masked_keys(softmax: ir.Node, known: Symbolic) -> MaskedKeys | None:
    dims = known.dims(softmax.inputs[0]) if is_op(softmax, "Softmax") else None
    if dims is None or len(dims) != 4 or softmax.attributes.get_int("axis", -1) not in (-1, 3):
        return None
    if (attention := attention_at(softmax)) is None:
        return _overwritten_keys(softmax, dims, known)
    masks = [mask for mask in attention.masks if mask.magnitude() > MASKED_BY / 10]
    if len(masks) != 1:
        return None
    return MaskedKeys(masks[0], dims[::3], softmax, (attention.scores, 1), attention.context)


def _overwritten_keys(softmax: ir.Node, dims: Dims, known: Symbolic) -> MaskedKeys | None:
    """Scores of any make, such as DeBERTa's, that a Where replaces. The heads may then be merged into the batch."""
    where, weights = producer_of(softmax.inputs[0], "Where"), softmax.outputs[0]
    context = _reader(weights)
    if context is not None and is_op(context, "Reshape") and (known.dims(context.outputs[0]) or ())[1:] == dims[2:]:
        weights, context = context.outputs[0], _reader(context.outputs[0])
    if context is not None and _takes_one_query(context, known):
        weights, context = context.outputs[0], _reader(context.outputs[0])
    if where is None or not sole_reader(where.outputs[0]) or context is None or not is_op(context, "MatMul"):
        return None
    if context.inputs[0] is weights and len(known.dims(context.inputs[1]) or ()) == len(known.dims(weights) or ()):
        for index in (1, 2):
            if (fill := scalar_of(where.inputs[index]) or 0) <= ABSORBING:
                mask = Mask(operand(where), (fill, 0) if index == 1 else (0, fill))
                return MaskedKeys(mask, dims[::3], softmax, (where, 3 - index), context)
    return None


def _takes_one_query(node: ir.Node, known: Symbolic) -> bool:
    """As `drop-unread-rows` does, keeping the axis."""
    row = selected_row(node, known)
    ranks = {len(known.dims(value) or ()) for value in (node.inputs[0], node.outputs[0])}
    return row is not None and ranks == {row.axis + 2}


def _reader(value: ir.Value) -> ir.Node | None:
    """The one node that reads the value's elements."""
    readers = [node for node, _ in value.uses() if not is_op(node, "Shape")]
    return readers[0] if len(readers) == 1 and not value.is_graph_output() else None


class UnreadTokens:
    """Works backwards from the outputs. The first axis of each value found is the batch, or the batch times heads."""

    def __init__(
        self,
        graph: ir.Graph,
        known: Symbolic,
        blocks: Sequence[MaskedKeys],
        early: Collection[ir.Value],
        blanked: Collection[ir.Value],
    ) -> None:
        """`early` values are known before the first layer. `blanked` outputs may be zero at unread tokens."""
        self._known, self._grid, self._early, self._blanked = known, blocks[0].grid, early, blanked
        self.axes: dict[ir.Node, set[int]] = {}
        """The axes along which a node's outputs matter at kept tokens only."""
        self.pooling_weights: list[ir.Value] = []
        """`[batch, sequence, 1]` factors: tokens where one is not zero must be kept too."""
        self._spared: dict[Slot, set[int]] = defaultdict(set)
        for block in blocks:
            self._spared[block.scores].add(self._rank(operand(*block.scores)) - 1)
            self._spared[block.context, 1].add(self._rank(operand(block.context, 1)) - 2)
        for node in reversed(graph):
            if node.domain == "" and node.inputs:
                self._visit(node)

    def _visit(self, node: ir.Node) -> None:
        for axis in self._token_axes(node):
            if (needs := self._needs(node, axis)) is not None:
                self.axes.setdefault(node, set()).add(axis)
                for index, row in needs.items():
                    if self._keeps_batch(node, index):
                        self._spared[node, index].add(row.axis)
        if node in self.axes:
            return
        if (first := selected_row(node, self._known)) is not None and first.axis and first.position == 0:
            self._spared[node, 0].add(first.axis)
        elif is_op(node, "Mul") and self._is_tokens(node.outputs[0]):
            self._note_pooling(node)

    def _note_pooling(self, product: ir.Node) -> None:
        for index in (0, 1):
            weights = operand(product, 1 - index)
            while (move := producer_of(weights, "Cast", "Expand")) is not None:
                weights = operand(move)
            if weights in self._early and self._known.dims(weights) == (*self._grid, 1):
                if self._is_tokens(operand(product, index)):
                    self._spared[product, index].add(1)
                    self.pooling_weights.append(weights)
                return

    def _token_axes(self, node: ir.Node) -> set[int]:
        reads = [self._spared[use] for value in node.outputs for use in value.uses() if not is_op(use.node, "Shape")]
        reads += [{1} if value in self._blanked else set() for value in node.outputs if value.is_graph_output()]
        axes = set.intersection(*reads) if reads else set()
        return {axis for axis in axes if all(self._has_tokens(value, axis) for value in node.outputs)}

    def _needs(self, node: ir.Node, axis: int) -> Needs | None:
        rank = self._rank(node.outputs[0])
        if is_op(node, "MatMul") and axis == rank - 1 and self._rank(node.inputs[1]) == rank:
            return {1: Row(axis, 0)}
        is_lookup = is_op(node, "GatherElements") or (is_op(node, "Gather") and self._rank(node.inputs[1]) == 1)
        if is_lookup and axis != node.attributes.get_int("axis", 0) % rank:
            return {0: Row(axis, 0)}
        return rows_needed(node, Row(axis, 0), self._known)

    def _keeps_batch(self, node: ir.Node, index: int) -> bool:
        """Whether each row of the batch in the result comes from that row of the input."""
        if self._grid[0] == 1 or is_op(node, "Reshape"):
            return True
        source, result = ((self._known.dims(each) or ())[:1] for each in (node.inputs[index], node.outputs[0]))
        return source == result and (self._needs(node, 0) or {}).get(index) == Row(0, 0)

    def _has_tokens(self, value: ir.Value, axis: int) -> bool:
        dims = self._known.dims(value) or ()
        if not 0 < axis < len(dims) or dims[axis] != self._grid[1]:
            return False
        is_output = value.is_graph_output()
        return dims[0] == self._grid[0] or (
            not is_output and isinstance(self._known.algebra.quotient(dims[0], self._grid[0]), int)
        )

    def _is_tokens(self, value: ir.Value) -> bool:
        return (self._known.dims(value) or ())[:-1] == self._grid

    def _rank(self, value: ir.Value | None) -> int:
        return len(self._known.dims(value) or ())
