"""Moves each Q and DQ pair up through the operators that only move values. No result changes.

The pair then follows a Conv, which writes 8 bits at once, and the moves are of a quarter of the bytes.
"""

import numpy as np
import onnx_ir as ir

from calibrant.graph.constants import constant_of
from calibrant.graph.edit import Editor
from calibrant.graph.scopes import is_op, operand, producer_of, sole_reader, walk
from calibrant.quant.plan.chain_rules import RULES, match, slots_read
from calibrant.quant.spec.tags import layers_of, tag

MOVES = ("move", "resize", "concat")


def hoist_quantization(model: ir.Model) -> None:
    editor = Editor(model)
    pending = [node for node in walk(model.graph) if is_op(node, "QuantizeLinear")]
    while pending:
        pending += _hoist(editor, pending.pop())


def _hoist(editor: Editor, quantize: ir.Node) -> list[ir.Node]:
    """Gives the QuantizeLinear nodes that take its place."""
    steps, dequantize = [quantize], sole_reader(quantize.outputs[0])
    while (step := producer_of(steps[0].inputs[0], "Mul", "Sub")) and _normalizes(step):
        steps.insert(0, step)
    move = operand(steps[0]).producer()
    if move is None or dequantize is None or not all(sole_reader(operand(step)) for step in steps):
        return []
    # OpenVINO folds these steps into the layer before them, whose own name is then lost.
    for layer in layers_of(move):
        for step in steps[:-1]:
            tag(step, layer)
    kind = next((op.kind for op in match(move)), None)
    if kind not in MOVES:
        return []
    slots, rank = slots_read(move, RULES[kind]), len(move.outputs[0].shape or ())
    shapes = [list(operand(move, slot).shape or ()) for slot in slots]
    widths = [shape[1] for shape in shapes if len(shape) == rank > 2 and isinstance(shape[1], int)]
    figures = [np.asarray(constant_of(step.inputs[1])) for step in steps[:-1]]
    if len(widths) < len(slots) or any(each.shape not in ((), (sum(widths), *[1] * (rank - 2))) for each in figures):
        return []
    hoisted, write = [], editor.before(move)
    for slot, width, end in zip(slots, widths, np.cumsum(widths), strict=True):
        value = operand(move, slot)
        for step, each in zip(steps, figures, strict=False):
            value = write(step.op_type, value, each[end - width : end] if each.ndim else each)
        hoisted.append(write.node("QuantizeLinear", value, *quantize.inputs[1:]))
        move.replace_input_with(slot, write("DequantizeLinear", hoisted[-1].outputs[0], *quantize.inputs[1:]))
    # The move's result is no longer the source's.
    move.outputs[0].name = editor.namer.fresh(f"{move.outputs[0].name}_normalized")
    editor.replace(dequantize.outputs[0], move.outputs[0])
    editor.prune(dequantize)
    return hoisted


def _normalizes(step: ir.Node) -> bool:
    """Whether it applies a constant that keeps the order of values, as a MaxPool needs."""
    constant = constant_of(step.inputs[1])
    return constant is not None and (step.op_type == "Sub" or bool((constant > 0).all()))
