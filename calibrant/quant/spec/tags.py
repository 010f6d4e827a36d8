"""Which layer each node of an emitted graph computes."""

import json
from base64 import b64decode, b64encode

import numpy as np
import onnx_ir as ir

from calibrant.arrays import Floats
from calibrant.graph.origins import METADATA_PREFIX
from calibrant.graph.scopes import walk

LAYER = f"{METADATA_PREFIX}layer"
STACKED = f"{METADATA_PREFIX}stacked"
RESCALED = f"{METADATA_PREFIX}rescaled."


def tag(node: ir.Node | None, layer: str) -> None:
    assert node is not None
    node.metadata_props[LAYER] = layer


def tag_stack(node: ir.Node, tagged: list[ir.Node]) -> None:
    """The node does the work of all those."""
    node.metadata_props[STACKED] = json.dumps([each.metadata_props[LAYER] for each in tagged])


def layers_of(node: ir.Node) -> list[str]:
    notes = node.metadata_props
    return [notes[LAYER]] if LAYER in notes else list(json.loads(notes.get(STACKED, "[]")))


def note_rescaled(model: ir.Model, layer: str, value: str, factors: Floats, shifts: Floats) -> None:
    """Records that the layer's output in the source is `value * factors + shifts`, by channel."""
    packed = (b64encode(np.asarray(each, "<f4").tobytes()).decode() for each in (factors, shifts))
    model.metadata_props[RESCALED + layer] = json.dumps([value, *packed])


def rescaled_output(model: ir.Model, layer: str) -> tuple[str, Floats, Floats] | None:
    if RESCALED + layer not in model.metadata_props:
        return None
    value, *packed = json.loads(model.metadata_props[RESCALED + layer])
    factors, shifts = (np.frombuffer(b64decode(each), "<f4") for each in packed)
    return value, factors, shifts


def tagged_names(model: ir.Model) -> dict[str, list[str]]:
    """The layers behind the name of each tagged node, and of its output."""
    return {
        name: layers
        for node in walk(model.graph)
        if (layers := layers_of(node))
        for name in (node.name, node.outputs[0].name)
        if name
    }
