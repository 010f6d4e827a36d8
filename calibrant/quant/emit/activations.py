"""Writes the 8-bit form of each variable, and wires the chain ops that run on it."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import onnx_ir as ir

from calibrant.graph.agnostic import marked_ports
from calibrant.graph.edit import Cursor, Editor, Operand
from calibrant.graph.scopes import bodies, operand, values_by_name, walk
from calibrant.quant.emit.conversions import (
    clamp_integers,
    denormalize,
    dequantize,
    normalize,
    quantize_tokens,
)
from calibrant.quant.plan.chain_rules import RULES, slots_read
from calibrant.quant.plan.folding import UNCHANGED, Change, Sink
from calibrant.quant.plan.gates import Held
from calibrant.quant.spec.encoding import Encoding, Scales
from calibrant.quant.spec.plan import ChainOp, Clamp, Plan
from calibrant.targets.ort_quirks import unfolded_one

Quantize = Callable[[Cursor, ir.Value, np.float32, Operand], ir.Value]


class EightBit:
    """Each method writes its nodes once for a variable. `value` is the variable in float, as its reader sees it now."""

    def __init__(
        self, editor: Editor, plan: Plan, encodings: Mapping[int, Encoding], quantize: Quantize, *, signed: bool
    ) -> None:
        self._editor, self._plan, self._encodings, self._quantize = editor, plan, dict(encodings), quantize
        self.signed, self.values = signed, values_by_name(editor.model)
        self.nodes = {node.name: node for node in walk(editor.model.graph)}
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

    def scales(self, index: int) -> Scales:
        return self._encodings[index].scales(signed=self.signed)

    def integers(self, index: int, value: ir.Value | None) -> ir.Value:
        if index not in self._integers:
            normalized = self.normalized(index, value)
            write, encoding = self._editor.after(normalized), self._encodings[index]
            if encoding.sides:
                self._integers[index], self.token_scales[index] = quantize_tokens(write, normalized, encoding)
            else:
                self._integers[index] = self._quantize(write, normalized, *self.scales(index))
        return self._integers[index]

    @cached_property
    def one(self) -> ir.Value:
        return unfolded_one(self._editor)

    def simulated(self, index: int, reader: ir.Node, slot: int = 0) -> ir.Value:
        """The reader's input through QuantizeLinear and DequantizeLinear, and still without shifts and factors."""
        value = operand(reader, slot)
        if value.graph is not reader.graph:
            # Runtimes fuse within one scope alone, and ONNX Runtime fails to load what it cannot fuse here.
            write, scales = self._editor.before(reader), self.scales(index)
            return write("DequantizeLinear", write("QuantizeLinear", self.normalized(index, value), *scales), *scales)
        if index not in self._simulated:
            integers = self.integers(index, value)
            self._simulated[index] = self._editor.after(integers)("DequantizeLinear", integers, *self.scales(index))
        return self._simulated[index]

    def make_native(
        self, index: int, integers: ir.Value, clamp: Clamp | None = None, change: Change = UNCHANGED
    ) -> None:
        """Declares that the value now holds the variable in 8 bits. Its readers get a float copy, until rewired."""
        variable, encoding = self._plan.variables[index], self._encodings[index]
        factors, shifts = change
        changed = replace(encoding, factors=encoding.factors / factors, shifts=(encoding.shifts - shifts) / factors)
        value, write = self.values[variable.value], self._editor.after(integers)
        uses = value.uses()
        self._integers[index] = clamp_integers(write, integers, variable, encoding, clamp)
        copy = dequantize(write, self._integers[index], variable, changed)
        self._editor.replace(value, copy, uses=uses, rename=True)
        copy.type = ir.TensorType(ir.DataType.FLOAT)
        integers.type = self._integers[index].type = ir.TensorType(ir.DataType.UINT8)

    def wire_outputs(self, op: ChainOp[int]) -> None:
        if RULES[op.kind].rescales:
            result = self.nodes[op.node].outputs[0]
            # The operator's own readers must not take the QuantizeLinear along when they are rerouted.
            quantize = self._editor.after(result).node("QuantizeLinear", None, *self.scales(op.outputs[0]))
            self.make_native(op.outputs[0], quantize.outputs[0], op.clamp)
            quantize.replace_input_with(0, result)
        else:
            for index in op.outputs:
                self.make_native(index, self.values[self._plan.variables[index].value])

    def wire_inputs(self, op: ChainOp[int]) -> None:
        node, rule = self.nodes[op.node], RULES[op.kind]
        slots, ends, held = slots_read(node, rule), [], []
        if rule.reads == "ports":
            port = marked_ports(node)[op.port]
            slots, ends = [] if port.input is None else [port.input], bodies(node)
        for slot, index in zip(slots, op.inputs, strict=False):
            integers = self.integers(index, node.inputs[slot])
            held.append(Held(integers, self._plan.variables[index], self._encodings[index]))
            if rule.reads == "gated":
                continue
            if rule.rescales:
                integers = self._editor.before(node)("DequantizeLinear", integers, *self.scales(index))
            node.replace_input_with(slot, integers)
        for body, index in zip(ends, op.inputs[len(slots) :], strict=True):
            place = port.body_output or 0
            body.outputs[place] = self.integers(index, body.outputs[place])
            body.outputs[place].type = ir.TensorType(ir.DataType.UINT8)
        rule.emit(node, self._editor.before(node), held)

    def wire_copies(self, op: ChainOp[int], sides: Collection[int]) -> None:
        """With Q and DQ, the op reads the 8-bit copy that a Conv has anyway, so the float one need not be kept.

        The variables of `sides` get such a copy for its sake.
        """
        node = self.nodes[op.node]
        write = partial(denormalize, self._editor.before(node))
        for slot, index in zip(slots_read(node, RULES[op.kind]), op.inputs, strict=True):
            if copy := self.simulated(index, node, slot) if index in sides else self._simulated.get(index):
                node.replace_input_with(slot, write(copy, self._plan.variables[index], self._encodings[index]))

    def normalized(self, index: int, value: ir.Value | None) -> ir.Value:
        assert value is not None
        if index not in self._normalized:
            variable, encoding = self._plan.variables[index], self._encodings[index]
            self._normalized[index] = normalize(self._editor.after(value), value, variable, encoding)
        return self._normalized[index]
