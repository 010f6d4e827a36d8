"""Runs a transformer's layers on its real tokens alone, where no output reads the padded ones.

    [batch, sequence, width] -> pack -> MatMul, Add, Gelu, norms on [1, tokens, width] -> unpack -> attention -> pack

A masked token reaches other tokens only as a key and a value of weight zero. So in a model that reads just the first
token, or that pools with weights of zero for it, nothing depends on it. Which tokens are masked is read from the
masks themselves, on each run.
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
from calibrant.graph.shapes.symbolic import Symbolic
from calibrant.passes.attention.packing import Packer
from calibrant.passes.attention.pattern import Mask
from calibrant.passes.attention.unread_tokens import MaskedKeys, UnreadTokens, masked_keys
from calibrant.store.objects import Store

TOKENWISE = (*UNARY, *BROADCASTING, "LayerNormalization", "MatMul", "ReduceMean", "Slice", "Split")
QUERIES = 2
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
    by_grid: dict[Dims, list[MaskedKeys]] = defaultdict(list)
    early = _fed_by_no_layer(graph)
    for block in filter(None, (masked_keys(node, known) for node in graph)):
        tensor = block.mask.tensor
        is_early = tensor in early or (tensor.graph is not graph and tensor_of(tensor) is None)
        if is_early and len(known.dims(tensor) or ()) == 4:
            by_grid[block.grid].append(block)
    if not by_grid:
        return False
    blocks = max(by_grid.values(), key=len)
    unread, tokens = UnreadTokens(graph, known, blocks, early, blanked), _Tokens(known, blocks[0].grid)
    nodes = tokens.packable(graph, unread.axes)
    # Where only keys and values can be packed, the gain does not pay for shapes that depend on the data.
    if 2 * sum(map(_weight_size, nodes)) <= sum(map(_weight_size, graph)):
        return False
    masks: dict[Mask, bool] = {}
    for block in blocks:
        has_rows = (known.dims(block.mask.tensor) or ())[2] == block.grid[1]
        masks[block.mask] = masks.get(block.mask, has_rows) and QUERIES in unread.axes.get(block.softmax, ())
    for value in (*(mask.tensor for mask in masks), *unread.pooling_weights):
        _hoist(value, nodes[0])
    packer = Packer(editor, masks, unread.pooling_weights, operand(nodes[0]), nodes[0])
    for output in [value for value in dict.fromkeys(graph.outputs) if value.producer() in unread.axes]:
        packer.blank(output, len(known.dims(output) or ()))
    _Rewriter(editor, tokens, packer).pack(nodes)
    return True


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
    """The values of `[batch, sequence, width]`, and the nodes that treat each of their tokens alone."""

    def __init__(self, known: Symbolic, grid: Dims) -> None:
        self.known, self.grid = known, grid

    def packable(self, graph: ir.Graph, axes: dict[ir.Node, set[int]]) -> list[ir.Node]:
        """In order: the layers that can run on packed tokens, and the token-wise nodes that follow them."""
        found: dict[ir.Node | None, None] = {}
        for node in graph:
            follows = any(value is not None and value.producer() in found for value in node.inputs)
            if 1 in axes.get(node, ()) and (follows or _weight_size(node)) and self._is_tokenwise(node):
                found[node] = None
        return list(filter(None, found))

    def width(self, value: ir.Value | None) -> int:
        """The last length of a `[batch, sequence, width]` value, and 0 for any other."""
        dims = self.known.dims(value) or ()
        return dims[2] if len(dims) == 3 and dims[:2] == self.grid and isinstance(dims[2], int) else 0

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
