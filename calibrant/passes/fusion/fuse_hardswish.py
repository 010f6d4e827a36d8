"""Fuses the activations of mobile networks, which older opsets spell in up to four nodes.

HardSigmoid: clip(x + 3, 0, 6) / 6        HardSwish: x * HardSigmoid(x)
"""

import onnx_ir as ir

from calibrant.graph.constants import scalar_of
from calibrant.graph.edit import Editor
from calibrant.graph.scopes import input_at, is_op, walk
from calibrant.passes.fusion.arithmetic import fuse, is_near, result_of, variable_of
from calibrant.store.objects import Store


def fuse_hardswish(model: ir.Model, store: Store) -> None:
    editor = Editor(model)
    for node in walk(model.graph):
        if is_op(node, "Clip"):
            _fuse_clip(editor, node)
        elif is_op(node, "HardSigmoid"):
            _fuse_gate(editor, node)


def _fuse_clip(editor: Editor, clip: ir.Node) -> None:
    if scalar_of(input_at(clip, 1)) != 0 or scalar_of(input_at(clip, 2)) != 6:
        return
    x = variable_of(clip.inputs[0], {(1, 0): 1, (0, 0): 3})
    if x is None:
        return
    if (result := result_of(clip.outputs[0], {(1, 1): 1 / 6}, x)) is not None:
        fuse(editor, result, "HardSwish", [x])
    elif (result := result_of(clip.outputs[0], {(0, 1): 1 / 6}, x)) is not None:
        fuse(editor, result, "HardSigmoid", [x], alpha=1 / 6, beta=0.5)


def _fuse_gate(editor: Editor, gate: ir.Node) -> None:
    x = gate.inputs[0]
    is_standard = is_near(gate.attributes.get_float("alpha"), 1 / 6) and gate.attributes.get_float("beta", 0.5) == 0.5
    if x is not None and is_standard and (result := result_of(gate.outputs[0], {(1, 1): 1}, x)) is not None:
        fuse(editor, result, "HardSwish", [x])
