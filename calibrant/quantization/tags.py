"""Which layer each node of an emitted graph computes."""

import onnx_ir as ir

from calibrant.graph.origins import METADATA_PREFIX
from calibrant.graph.scopes import walk

LAYER = f"{METADATA_PREFIX}layer"


def tag(node: ir.Node | None, layer: str) -> None:
    assert node is not None
    node.metadata_props[LAYER] = layer


def tagged_names(model: ir.Model) -> dict[str, str]:
    """The layer behind the name of each tagged node, and of its output."""
    return {
        name: node.metadata_props[LAYER]
        for node in walk(model.graph)
        if LAYER in node.metadata_props
        for name in (node.name, node.outputs[0].name)
        if name
    }
