"""Writes the 8-bit form of each variable, and wires the links that run on it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import onnx_ir as ir

from calibrant.graph.agnostic import marked_ports
from calibrant.graph.edit import Editor
from calibrant.graph.scopes import bodies, is_op, operand, producer_of, values_by_name, walk
from calibrant.quant.emit.conversions import (
    clamp_integers,
    denormalize,
    dequantize,
    grid_of,
    normalize,
    quantize_tokens,
)
from calibrant.quant.plan.folding import UNCHANGED, Change, Sink
from calibrant.quant.plan.scale_groups import RESCALING
from calibrant.quant.spec.encoding import Encoding
from calibrant.quant.spec.plan import Clamp, Link, Plan
from calibrant.targets.table import Target


class EightBit:
    """Each method writes its nodes once for a variable. `value` is the variable in float, as its reader sees it now."""

    def __init__(self, editor: Editor, plan: Plan, encodings: Mapping[int, Encoding], target: Target) -> None:
        self._editor, self._plan, self._target = editor, plan, target
        self._encodings = dict(encodings)
        self._values = values_by_name(editor.model)
        self._nodes = {node.name: node for node in walk(editor.model.graph)}
        self._integers: dict[int, ir.Value] = {}
        self._normalized: dict[int, ir.Value] = {}
        self.token_scales: dict[int, ir.Value] = {}
        self._simulated: dict[int, ir.Value] = {}

    def note_folded(self, index: int, sink: Sink) -> Encoding:
        """Leaves to the sink what it can take, and gives that part of the encoding."""
        whole = self._encodings[index]
        plain = replace(whole, factors=np.ones_like(whole.factors), shifts=np.zeros_like(whole.shifts))
        folded = replace(
            plain, factors=(whole if sink.factors else plain).factors, shifts=(whole if sink.shifts else plain).shifts
        )
        left = (whole.shifts - folded.shifts) / folded.factors
        self._encodings[index] = replace(whole, factors=whole.factors / folded.factors, shifts=left)
        return folded

    def grid(self, index: int) -> tuple[np.float32, np.integer]:
        return grid_of(self._encodings[index], signed=self._target.symmetric)

    def integers(self, index: int, value: ir.Value | None) -> ir.Value:
        if index not in self._integers:
            normalized = self._normalize(index, value)
            write, encoding = self._editor.after(normalized), self._encodings[index]
            if encoding.sides:
                self._integers[index], self.token_scales[index] = quantize_tokens(write, normalized, encoding)
            elif self._target.spelling == "operators" and _follows_max_pool(normalized):
                # ONNX Runtime would move the QuantizeLinear before the MaxPool, which is then thirty times slower.
                scale, zero_point = self.grid(index)
                self._integers[index] = write("QuantizeLinear", write("Mul", normalized, 2.0), 2 * scale, zero_point)
            else:
                self._integers[index] = write("QuantizeLinear", normalized, *self.grid(index))
        return self._integers[index]

    @cached_property
    def one(self) -> ir.Value:
        """A 1 that is not folded away: ONNX Runtime fuses MatMulInteger only with a product of two scales."""
        write = self._editor.before(self._editor.model.graph[0], "one")
        # Each reader of a DequantizeLinear would get a copy of its own.
        return write("Abs", write("DequantizeLinear", np.uint8(1), 1.0, np.uint8(0)))

    def simulated(self, index: int, reader: ir.Node) -> ir.Value:
        """The reader's input through QuantizeLinear and DequantizeLinear, and still without shifts and factors."""
        value = operand(reader)
        if value.graph is not reader.graph:
            # Runtimes fuse within one scope alone, and ONNX Runtime fails to load what it cannot fuse here.
            write, grid = self._editor.before(reader), self.grid(index)
            return write("DequantizeLinear", write("QuantizeLinear", self._normalize(index, value), *grid), *grid)
        if index not in self._simulated:
            integers = self.integers(index, value)
            self._simulated[index] = self._editor.after(integers)("DequantizeLinear", integers, *self.grid(index))
        return self._simulated[index]

    def make_native(
        self, index: int, integers: ir.Value, clamp: Clamp | None = None, change: Change = UNCHANGED
    ) -> None:
        """Declares that the value now holds the variable in 8 bits. Its readers get a float copy, until rewired."""
        variable, encoding = self._plan.variables[index], self._encodings[index]
        factors, shifts = change
        changed = replace(encoding, factors=encoding.factors / factors, shifts=(encoding.shifts - shifts) / factors)
        value, write = self._values[variable.value], self._editor.after(integers)
        uses = value.uses()
        self._integers[index] = clamp_integers(write, integers, variable, encoding, clamp)
        copy = dequantize(write, self._integers[index], variable, changed)
        self._editor.replace(value, copy, uses=uses, rename=True)
        copy.type = ir.TensorType(ir.DataType.FLOAT)
        integers.type = self._integers[index].type = ir.TensorType(ir.DataType.UINT8)

    def wire_outputs(self, link: Link) -> None:
        if link.kind in RESCALING:
            result = self._nodes[link.node].outputs[0]
            # The operator's own readers must not take the QuantizeLinear along when they are rerouted.
            quantize = self._editor.after(result).node("QuantizeLinear", None, *self.grid(link.outputs[0]))
            self.make_native(link.outputs[0], quantize.outputs[0], link.clamp)
            quantize.replace_input_with(0, result)
        else:
            for index in link.outputs:
                self.make_native(index, self._values[self._plan.variables[index].value])

    def wire_inputs(self, link: Link) -> None:
        node = self._nodes[link.node]
        slots, ends = list(range(len(link.inputs))), []
        if link.kind in ("branch", "carry"):
            port = marked_ports(node)[link.port]
            slots, ends = [] if port.input is None else [port.input], bodies(node)
        for slot, index in zip(slots, link.inputs, strict=False):
            integers = self.integers(index, node.inputs[slot])
            if link.kind in RESCALING:
                # ONNX Runtime fuses these three into QLinearAdd or QLinearAveragePool.
                integers = self._editor.before(node)("DequantizeLinear", integers, *self.grid(index))
            node.replace_input_with(slot, integers)
        for body, index in zip(ends, link.inputs[len(slots) :], strict=True):
            place = port.body_output or 0
            body.outputs[place] = self.integers(index, body.outputs[place])
            body.outputs[place].type = ir.TensorType(ir.DataType.UINT8)
        if is_op(node, "Sum"):
            node.op_type = "Add"
        if is_op(node, "AveragePool"):
            # They are all 1, and ONNX Runtime would hand them to a kernel that refuses the attribute.
            node.attributes.pop("dilations", None)
        if is_op(node, "Pad"):
            node.resize_inputs(3)
            node.replace_input_with(2, self._editor.constant(self.grid(link.inputs[0])[1], f"{node.name}_fill"))

    def wire_skip(self, link: Link) -> None:
        """With Q and DQ, an Add reads the 8-bit copy that a Conv has anyway, so the float one need not be kept."""
        node = self._nodes[link.node]
        write = partial(denormalize, self._editor.before(node))
        for slot, index in enumerate(link.inputs):
            if index in self._simulated:
                node.replace_input_with(
                    slot, write(self._simulated[index], self._plan.variables[index], self._encodings[index])
                )

    def _normalize(self, index: int, value: ir.Value | None) -> ir.Value:
        assert value is not None
        if index not in self._normalized:
            variable, encoding = self._plan.variables[index], self._encodings[index]
            self._normalized[index] = normalize(self._editor.after(value), value, variable, encoding)
        return self._normalized[index]


def _follows_max_pool(value: ir.Value | None) -> bool:
    while (move := producer_of(value, "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice")) is not None:
        value = move.inputs[0]
    return producer_of(value, "MaxPool") is not None
