"""The chain ops: operators that can run on 8-bit values between two Convs. A new one is an entry in `RULES`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import onnx_ir as ir

from calibrant.graph.agnostic import marked_ports
from calibrant.graph.constants import constant_of, scalar_of
from calibrant.graph.edit import Cursor
from calibrant.graph.scopes import input_at, is_op, operand, sole_reader
from calibrant.quant.plan import gates
from calibrant.quant.plan.gates import Held
from calibrant.quant.plan.layers import clamped, name_of
from calibrant.quant.spec.plan import ChainOp
from calibrant.targets.ort_quirks import drop_dilations, spell_out_depth_to_space


@dataclass(frozen=True)
class Rule:
    ops: tuple[str, ...]
    channels: Literal["same", "stacked", "mixed"]
    """Which channels share a factor: those at one place in each value, or with each side's values laid end to end.

    `mixed` is for an operator that moves channels or cannot pass factors on. Its whole chain then has none.
    """
    accepts: Callable[[ir.Node], bool] = lambda _: True
    reads: Literal["first", "all", "gated", "ports"] = "first"
    """Which of its inputs are 8-bit. With `ports`, each data port of the node is a chain op of its own.

    With `gated`, it is the one that is multiplied by a gate, and `emit` wires the node.
    """
    rescales: bool = False
    """Whether it runs between DequantizeLinear and QuantizeLinear, to be fused. If not, its values share a scale."""
    clamps: bool = False
    """Whether its result's range stands in for a Relu or Clip after it."""
    ends: bool = False
    """Whether a chain may end in it, with no Conv after: its result is much less to turn into float."""
    pays_for_factors: bool = False
    """Whether it takes one more kernel if its input has channel factors."""
    from_float: int = 0
    """How many of its first inputs are worth quantizing for it alone, as a loop's initial value is."""
    emit: Callable[[ir.Node, Cursor, list[Held]], None] = lambda *_: None
    """Finishes the node once it is wired. It gets a cursor before the node, and its 8-bit inputs."""


def _as_add(node: ir.Node, *_: object) -> None:
    node.op_type = "Add"


def _is_plain_pool(node: ir.Node) -> bool:
    return not node.attributes.get_int("ceil_mode", 0) and set(node.attributes.get_ints("dilations", [1])) == {1}


def _is_only_reader(node: ir.Node) -> bool:
    """Squeeze-excite reads the value again, in float."""
    return sole_reader(operand(node)) is node


def _repeats_pixels(node: ir.Node) -> bool:
    cropping = node.attributes.get_string("coordinate_transformation_mode") == "tf_crop_and_resize"
    scales = constant_of(input_at(node, 2))
    spatial = "axes" not in node.attributes and (scales is None or scales.size == 0 or scales[1] == 1)
    return node.attributes.get_string("mode", "nearest") == "nearest" and spatial and not cropping


def _pads_pixels(node: ir.Node) -> bool:
    pads, fill = constant_of(node.inputs[1]), input_at(node, 2)
    spatial = pads is not None and len(pads) > 4 and not pads.reshape(2, -1)[:, 1].any()
    return spatial and input_at(node, 3) is None and (fill is None or scalar_of(fill) == 0)


def _fill_with_zero_point(node: ir.Node, write: Cursor, inputs: list[Held]) -> None:
    node.resize_inputs(3)
    node.replace_input_with(2, write.constant(inputs[0].encoding.scales().zero_point, "fill"))


def _is_along_channels(node: ir.Node) -> bool:
    return node.attributes.get_int("axis", 0) == 1


# By `ChainOp.kind`. A node gets the first rule that accepts it.
RULES = {
    "add": Rule(
        ("Add", "Sum"), "same", lambda node: len(node.inputs) == 2, "all", rescales=True, clamps=True, emit=_as_add
    ),
    "pool": Rule(("AveragePool",), "same", _is_plain_pool, rescales=True, emit=drop_dilations),
    "mean": Rule(("GlobalAveragePool",), "same", _is_only_reader, rescales=True, ends=True),
    "leak": Rule(("LeakyRelu",), "same", rescales=True),
    "silu": Rule(("Mul",), "same", gates.is_silu, "gated", rescales=True, pays_for_factors=True, emit=gates.write_silu),
    "hardswish": Rule(("HardSwish",), "same", reads="gated", rescales=True, emit=gates.write_hardswish),
    "move": Rule(("Identity", "MaxPool"), "same", lambda node: len(node.outputs) == 1),
    "resize": Rule(("Resize",), "same", _repeats_pixels),
    "pad": Rule(("Pad",), "same", _pads_pixels, emit=_fill_with_zero_point),
    "concat": Rule(("Concat",), "stacked", _is_along_channels, "all"),
    "join": Rule(("Concat",), "mixed", reads="all"),
    "split": Rule(("Split",), "stacked", _is_along_channels),
    "shuffle": Rule(("Split", "Slice", "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Gather"), "mixed"),
    "unfold": Rule(("DepthToSpace",), "mixed", emit=spell_out_depth_to_space),
    "branch": Rule(("If",), "same", reads="ports"),
    "carry": Rule(("Loop", "Scan"), "same", reads="ports", from_float=1),
}


def match(node: ir.Node) -> Iterator[ChainOp[str]]:
    kind = next((kind for kind, rule in RULES.items() if is_op(node, *rule.ops) and rule.accepts(node)), None)
    if kind is None:
        return
    rule = RULES[kind]

    def chain_op(inputs: Sequence[ir.Value | None], outputs: Sequence[ir.Value], **fields: Any) -> ChainOp[str]:
        reads, writes = tuple(map(name_of, inputs)), tuple(map(name_of, outputs))
        return ChainOp[str](kind=kind, node=node.name or "", inputs=reads, outputs=writes, **fields)

    if rule.reads == "ports":
        for place, port in enumerate(marked_ports(node)):
            sides = port.values(node)
            if is_op(node, "If") and len(sides) == 3:
                yield chain_op(sides[:2], sides[2:], port=place)
            elif len(sides) == 4:
                start, entry, end, result = sides
                yield chain_op([start, end], [entry, result], port=place)
    else:
        result, clamp = clamped(node.outputs[0]) if rule.clamps else (node.outputs[0], None)
        inputs = [node.inputs[slot] for slot in slots_read(node, rule)]
        yield chain_op(inputs, [result, *node.outputs[1:]], clamp=clamp)


def slots_read(node: ir.Node, rule: Rule) -> list[int]:
    """The places of the node's 8-bit inputs, for a rule without ports."""
    return [*range(len(node.inputs))] if rule.reads == "all" else [gates.gated_slot(node) * (rule.reads == "gated")]
