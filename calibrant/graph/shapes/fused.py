"""The shapes of what ONNX Runtime's attention operators return, which ONNX's inference does not know."""

import onnx
import onnx_ir as ir
from onnx.helper import make_node

from calibrant.graph.edit import MICROSOFT
from calibrant.graph.origins import METADATA_PREFIX
from calibrant.graph.scopes import operand

# On a MultiHeadAttention that a pass made: its values are as wide as its queries. A source model's need not be.
FUSED_ATTENTION = f"{METADATA_PREFIX}attention"


def is_rotary(node: ir.Node) -> bool:
    return (node.domain, node.op_type) == (MICROSOFT, "RotaryEmbedding")


def keeps_shape(node: ir.Node) -> bool:
    """Whether it is such an operator, with a first output like its first input."""
    return is_rotary(node) or FUSED_ATTENTION in node.metadata_props


def caches_of(node: ir.Node) -> list[tuple[ir.Value, ir.Value, ir.Value]]:
    """The new keys, the past ones and the two joined; and the same of the values. Empty without a cache."""
    return [(operand(node, slot), operand(node, slot + 5), node.outputs[slot]) for slot in range(1, len(node.outputs))]


def stand_ins(node: ir.Node) -> list[onnx.NodeProto]:
    """For a node that `keeps_shape`: standard nodes whose outputs have the shapes of its own."""
    nodes = [make_node("Identity", [operand(node).name or ""], [node.outputs[0].name or ""])]
    for cache in caches_of(node):
        new, past, present = (value.name or "" for value in cache)
        shape, split, turned = (f"{METADATA_PREFIX}{present}.{role}" for role in ("shape", "split", "turned"))
        nodes += [
            make_node("Constant", [], [shape], value_ints=[0, 0, node.attributes.get_int("num_heads"), -1]),
            make_node("Reshape", [new, shape], [split]),
            make_node("Transpose", [split], [turned], perm=[0, 2, 1, 3]),
            make_node("Concat", [past, turned], [present], axis=2),
        ]
    return nodes
