"""Reorders the heads of queries at no cost, in the weights of the layers before and after attention."""

import numpy as np
import onnx_ir as ir

from calibrant.graph.constants import constant_of, stored_constant, tensor_of
from calibrant.graph.edit import Editor
from calibrant.graph.operators import BROADCASTING, REDUCING, UNARY, axes_of
from calibrant.graph.scopes import is_op, operand, sole_reader
from calibrant.graph.shapes.fused import is_rotary
from calibrant.graph.shapes.symbolic import Symbolic
from calibrant.passes.attention.block import Block
from calibrant.passes.attention.heads import SWAPPED
from calibrant.passes.fusion.merge_matmuls import has_own_weight
from calibrant.store.objects import Store


def interleave_groups(editor: Editor, store: Store, known: Symbolic, block: Block) -> bool:
    """Puts the first head of every group first, then the second of each. False, with no change, if it cannot."""
    queries, output_layer = block.queries, sole_reader(block.merge.outputs[0])
    nodes = _makers(known, block)
    if nodes is None or output_layer is None or not has_own_weight(output_layer):
        return False
    channels = np.arange(queries.count * queries.width)
    order = channels.reshape(block.keys.count, block.group, -1).swapaxes(0, 1).ravel()
    weights = [
        (node, index, -1)
        for node in nodes
        for index, value in enumerate(node.inputs)
        if is_op(node, "MatMul", *BROADCASTING) and (tensor := tensor_of(value)) is not None
        if tensor.shape.numpy()[-1:] == channels.shape
    ]
    for node, index, axis in (*weights, (output_layer, 1, 0)):
        old = operand(node, index)
        tensor = stored_constant(store, np.take(np.asarray(constant_of(old)), order, axis))
        editor.rewire(node, index, editor.constant(tensor, f"{old.name}_reordered", old.graph))
    # A value that is no longer the source's must not pass for it.
    for value in (block.merge.outputs[0], *(node.outputs[0] for node in nodes)):
        value.name = editor.namer.fresh(f"{value.name}_reordered")
    return True


def _makers(known: Symbolic, block: Block) -> list[ir.Node] | None:
    """The nodes from a layer to the queries, if they treat all heads alike and serve nothing else."""
    values, nodes = [block.queries.value], []
    for value in values:
        node = value.producer()
        sources = None if node is None else _sources(known, block, node)
        if node is None or sources is None or value.is_graph_output():
            return None
        nodes.append(node)
        values += [each for each in dict.fromkeys(sources) if each not in values]
    inner = all(reader in nodes or is_op(reader, "Shape") for value in values[1:] for reader, _ in value.uses())
    return nodes if inner and block.queries.order == SWAPPED and _only_feeds(values[0], block) else None


def _sources(known: Symbolic, block: Block, node: ir.Node) -> list[ir.Value] | None:
    """The inputs whose heads must move for those of the node's result to move alike."""
    heads, dims = block.queries, known.dims(node.outputs[0]) or ()
    joined, split = (heads.batch, heads.tokens, heads.count * heads.width), (heads.batch, heads.tokens, heads.count)
    if len(node.outputs) != 1 or not (dims == joined or (dims[:3] == split and dims[3:] in ((1,), (heads.width,)))):
        return None
    if has_own_weight(node):
        return [] if dims == joined else None
    if is_op(node, *UNARY, *BROADCASTING):
        constants = [tensor for each in node.inputs if (tensor := tensor_of(each)) is not None]
        variables = [each for each in node.inputs if each is not None and tensor_of(each) is None]
        same_rank = all(len(known.dims(each) or ()) == len(dims) for each in variables)
        return variables if same_rank and all(len(each.shape) <= 1 for each in constants) else None
    is_headwise = (
        is_op(node, "Reshape")
        or (is_op(node, *REDUCING) and len(dims) == 4 and axes_of(node, 4) == [3])
        or (is_rotary(node) and node.attributes.get_int("num_heads") == heads.count)
    )
    return [operand(node)] if is_headwise else None


def _only_feeds(value: ir.Value, block: Block) -> bool:
    reader = sole_reader(value)
    while reader is not None and reader is not block.attention.scores:
        reader = sole_reader(reader.outputs[0]) if is_op(reader, "Transpose", "Mul", "Div") else None
    return reader is not None
