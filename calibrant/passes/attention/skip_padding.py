"""Runs a transformer's layers on its real tokens alone, where no output reads the padded ones.

    [batch, sequence, width] -> pack -> MatMul, Add, Gelu, norms on [1, tokens, width] -> unpack -> attention -> pack

A masked token reaches other tokens only as a key and a value of weight zero. So in a model that reads just the first
token, nothing depends on it. Which tokens are masked is read from the attention mask itself, on each run.
"""

from collections import defaultdict
from collections.abc import Sequence

import onnx_ir as ir

from calibrant.graph.constants import tensor_of
from calibrant.graph.edit import Editor
from calibrant.graph.operators import BROADCASTING, UNARY, permutation_of
from calibrant.graph.scopes import is_op, operand, producer_of, scopes, sole_reader, values_read
from calibrant.graph.shapes.dims import Dims
from calibrant.graph.shapes.inference import infer_shapes
from calibrant.graph.shapes.rows import Row, rows_needed, selected_row
from calibrant.graph.shapes.symbolic import Symbolic
from calibrant.passes.attention.packing import MASKED_BY, Packer
from calibrant.passes.attention.pattern import Attention, Mask, attention_at
from calibrant.store.objects import Store

TOKENWISE = (*UNARY, *BROADCASTING, "LayerNormalization", "MatMul", "Split")
HEADS_FIRST, HEADS_FIRST_TURNED = (0, 2, 1, 3), (0, 2, 3, 1)


def skip_padding(model: ir.Model, store: Store) -> None:
    pack_tokens(model, blanked=frozenset())


def pack_tokens(model: ir.Model, blanked: frozenset[ir.Value]) -> None:
    """`blanked` are the outputs that may be zero at masked tokens."""
    if not any(is_op(node, "Softmax") for graph in model.graphs() for node in graph):
        return
    known, editor = Symbolic(model), Editor(model)
    changed = [_skip_in(graph, known, editor, blanked) for graph in scopes(model.graph)]
    if any(changed):
        infer_shapes(model)


def _skip_in(graph: ir.Graph, known: Symbolic, editor: Editor, blanked: frozenset[ir.Value]) -> bool:
    blocks: dict[tuple[Mask, Dims], list[Attention]] = defaultdict(list)
    shared = _fed_by_no_layer(graph)
    for attention in filter(None, map(attention_at, graph)):
        weights = operand(attention.context)
        dims = known.dims(weights) or ()
        masks = [_for_all_queries(mask) for mask in attention.masks if mask.magnitude() > MASKED_BY / 10]
        if len(dims) != 4 or len(masks) != 1 or len(known.dims(tensor := masks[0].tensor) or ()) != 4:
            continue
        if tensor in shared or (tensor.graph is not graph and tensor_of(tensor) is None):
            blocks[masks[0], (dims[0], dims[3])].append(attention)
    if not blocks:
        return False
    mask, grid = max(blocks, key=lambda key: len(blocks[key]))
    tokens = _Tokens(known, grid, blanked)
    axes = tokens.sparing_nodes(graph, blocks[mask, grid])
    nodes = tokens.packable(graph, axes)
    # Where only keys and values can be packed, the gain does not pay for shapes that depend on the data.
    if 2 * sum(map(_weight_size, nodes)) <= sum(map(_weight_size, graph)):
        return False
    _hoist(mask.tensor, nodes[0])
    packer = Packer(editor, mask, operand(nodes[0]), nodes[0])
    for output in [value for value in dict.fromkeys(graph.outputs) if value.producer() in axes]:
        packer.blank(output, len(known.dims(output) or ()))
    _Rewriter(editor, tokens, packer).pack(nodes)
    return True


def _for_all_queries(mask: Mask) -> Mask:
    """The mask before `drop-unread-rows` took one query's row of it."""
    cut = producer_of(mask.tensor, "Gather")
    is_row = cut is not None and cut.attributes.get_int("axis") == 2 and len(operand(cut, 1).shape or ()) == 1
    return Mask(operand(cut), mask.fill) if cut is not None and is_row else mask


def _fed_by_no_layer(graph: ir.Graph) -> set[ir.Value]:
    """The values that come from the contents of inputs, as a padding mask does, and that need no MatMul's result."""
    fed, late = set(graph.inputs), set[ir.Value]()
    for node in graph:
        read = values_read(node)
        if is_op(node, "MatMul") or not late.isdisjoint(read):
            late.update(node.outputs)
        elif not is_op(node, "Shape") and not fed.isdisjoint(read):
            fed.update(node.outputs)
    return fed


def _hoist(value: ir.Value, before: ir.Node) -> None:
    """Moves the nodes that compute the value ahead of a node that they do not depend on."""
    assert before.graph is not None
    wanted, moved = {value}, []
    for node in reversed(before.graph):
        if node is before:
            break
        if not wanted.isdisjoint(node.outputs):
            wanted.update(values_read(node))
            moved.append(node)
    before.prepend(moved[::-1])


def _weight_size(node: ir.Node) -> int:
    weight = tensor_of(node.inputs[1]) if is_op(node, "MatMul") else None
    return 0 if weight is None or len(weight.shape) != 2 or weight.dtype != ir.DataType.FLOAT else weight.size


class _Tokens:
    """Finds the values of which no output depends on the masked tokens. Their first axis is the batch."""

    def __init__(self, known: Symbolic, grid: Dims, blanked: frozenset[ir.Value]) -> None:
        self.known, self.grid, self.blanked = known, grid, blanked

    def packable(self, graph: ir.Graph, axes: dict[ir.Node, int]) -> list[ir.Node]:
        """In order: the layers that can run on packed tokens, and the token-wise nodes that follow them."""
        found: dict[ir.Node | None, None] = {}
        for node in graph:
            follows = any(value is not None and value.producer() in found for value in node.inputs)
            if axes.get(node) == 1 and (follows or _weight_size(node)) and self._is_tokenwise(node):
                found[node] = None
        return list(filter(None, found))

    def width(self, value: ir.Value | None) -> int:
        """The last length of a `[batch, sequence, width]` value, and 0 for any other."""
        dims = self.known.dims(value) or ()
        return dims[2] if len(dims) == 3 and dims[:2] == self.grid and isinstance(dims[2], int) else 0

    def sparing_nodes(self, graph: ir.Graph, blocks: list[Attention]) -> dict[ir.Node, int]:
        """The token axis of each node whose outputs matter at kept tokens only."""
        spared = {(block.scores, 1): 3 for block in blocks} | {(block.context, 1): 2 for block in blocks}
        axes = {}
        for node in reversed(graph):
            if node.domain != "" or not node.inputs:
                continue
            axis = self._token_axis(node, spared)
            if axis is not None and (needs := rows_needed(node, Row(axis, 0), self.known)) is not None:
                axes[node] = axis
                by_batch = rows_needed(node, Row(0, 0), self.known) or {}
                for index, row in needs.items():
                    if self.grid[0] == 1 or by_batch.get(index) == Row(0, 0):
                        spared[node, index] = row.axis
            elif (first := selected_row(node, self.known)) is not None and first.axis and first.position == 0:
                spared[node, 0] = first.axis
        return axes

    def _token_axis(self, node: ir.Node, spared: dict[tuple[ir.Node, int], int]) -> int | None:
        uses = (use for value in node.outputs for use in value.uses() if not is_op(use.node, "Shape"))
        axes = {spared.get(use) for use in uses}
        axes |= {1 if value in self.blanked else None for value in node.outputs if value.is_graph_output()}
        axis = axes.pop() if len(axes) == 1 else None
        for value in node.outputs:
            dims = self.known.dims(value) or ()
            if not axis or axis >= len(dims) or (dims[0], dims[axis]) != self.grid:
                return None
        return axis

    def _is_tokenwise(self, node: ir.Node) -> bool:
        if not is_op(node, *TOKENWISE) or not all(map(self.width, node.outputs)):
            return False
        if is_op(node, "MatMul"):
            return bool(_weight_size(node) and self.width(node.inputs[0]))
        return all(value is None or self.width(value) or self._is_same_for_all(value) for value in node.inputs)

    def _is_same_for_all(self, value: ir.Value) -> bool:
        dims = self.known.dims(value)
        return dims is not None and set(dims[:-1]) <= {1}


class _Rewriter:
    def __init__(self, editor: Editor, tokens: _Tokens, packer: Packer) -> None:
        self.editor, self.tokens, self.packer = editor, tokens, packer

    def pack(self, nodes: list[ir.Node]) -> None:
        packed = {value: value for node in nodes for value in node.outputs}
        members = set(nodes)
        exits = [(value, [use for use in value.uses() if use.node not in members]) for value in packed]
        entries = []
        for node in nodes:
            for index, value in enumerate(node.inputs):
                if value is not None and self.tokens.width(value):
                    if value not in packed:
                        packed[value] = self._enter(value, node)
                        entries.append(value)
                    node.replace_input_with(index, packed[value])
        for value, uses in exits:
            self._leave(value, uses)
            value.name, value.shape = self.editor.namer.fresh(f"{value.name}_packed"), None
        self.editor.release(*entries)

    def _enter(self, value: ir.Value, reader: ir.Node) -> ir.Value:
        reshape = producer_of(value, "Reshape")
        transpose = None if reshape is None else producer_of(reshape.inputs[0], "Transpose")
        heads = None if transpose is None else self._heads(transpose.outputs[0])
        if transpose is not None and heads is not None and permutation_of(transpose, 4) == HEADS_FIRST:
            return self.packer.pack_heads(operand(transpose), *heads, reader)
        return self.packer.pack(value, self.tokens.width(value), reader)

    def _leave(self, value: ir.Value, uses: Sequence[tuple[ir.Node, int]]) -> None:
        others = [(node, index) for node, index in uses if not self._split_heads(value, node)]
        # A Shape that only served a replaced Reshape has gone with it.
        if others := [(node, index) for node, index in others if node.graph is not None]:
            unpacked = self.packer.unpack(value, self.tokens.width(value))
            for reader, index in others:
                reader.replace_input_with(index, unpacked)

    def _split_heads(self, value: ir.Value, reshape: ir.Node) -> bool:
        """Replaces Reshape -> Transpose into heads, if that is what reads the value."""
        heads = self._heads(reshape.outputs[0]) if is_op(reshape, "Reshape") else None
        transpose = None if heads is None else sole_reader(reshape.outputs[0])
        if heads is None or transpose is None or not is_op(transpose, "Transpose"):
            return False
        order = permutation_of(transpose, 4)
        if order not in (HEADS_FIRST, HEADS_FIRST_TURNED):
            return False
        split = self.packer.unpack_heads(value, *heads)
        if order == HEADS_FIRST_TURNED:
            # Runtimes fold this one into the MatMul.
            split = self.editor.before(transpose, f"{split.name}_turned")("Transpose", split, perm=[0, 1, 3, 2])
        self.editor.take_over(transpose.outputs[0], split)
        return True

    def _heads(self, value: ir.Value) -> tuple[int, int] | None:
        """The last two lengths of a `[batch, sequence, heads, width]` value."""
        match self.tokens.known.dims(value):
            case (batch, sequence, int(heads), int(width)) if (batch, sequence) == self.tokens.grid:
                return heads, width
        return None
