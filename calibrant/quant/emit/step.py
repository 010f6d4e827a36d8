"""The `emit` step: writes each layer at its precision, in the target's spelling."""

import numpy as np
import onnx_ir as ir

from calibrant.graph.constants import constant_of, tensor_of
from calibrant.graph.edit import Editor
from calibrant.graph.scopes import input_at, is_op
from calibrant.passes.canonical.remove_dead_code import remove_dead_code
from calibrant.quant.emit.activations import EightBit
from calibrant.quant.emit.blocks import HeldBlocks
from calibrant.quant.emit.emitters import EMITTERS
from calibrant.quant.emit.hoisting import hoist_quantization
from calibrant.quant.emit.layers import Site, float_operator
from calibrant.quant.emit.pooling import size_global_pools
from calibrant.quant.emit.stacking import stack_siblings
from calibrant.quant.emit.weights import HeldWeight, variant_for
from calibrant.quant.emit.widths import widen_channels
from calibrant.quant.plan.folding import UNCHANGED, Change, find_sink
from calibrant.quant.plan.layers import bias_of
from calibrant.quant.plan.region import integer_region
from calibrant.quant.spec.choice import Choice
from calibrant.quant.spec.encoding import Encoding
from calibrant.quant.spec.fit import Fitted
from calibrant.quant.spec.matrices import along_outputs
from calibrant.quant.spec.plan import Layer, Plan
from calibrant.quant.spec.precision import STATIC, WEIGHTS, Precisions
from calibrant.quant.spec.tags import note_rescaled, tag
from calibrant.records import Ref
from calibrant.store.graphs import get_graph, put_graph
from calibrant.store.objects import Store
from calibrant.targets.ort_quirks import spell_out_resizes
from calibrant.targets.table import Target


def emit(store: Store, *, graph: Ref, plan: Ref, fit: Ref, choice: Ref, target: Target) -> Ref:
    precisions = Choice.get(store, choice).precisions
    return put_graph(
        store, quantized_graph(store, graph, Plan.get(store, plan), Fitted.get(store, fit), precisions, target)
    )


def quantized_graph(
    store: Store, graph: Ref, plan: Plan, fitted: Fitted, precisions: Precisions, target: Target
) -> ir.Model:
    model = get_graph(store, graph)
    if target.quantizes_early:
        size_global_pools(model)
    _Rewriter(store, model, plan, fitted, precisions, target).rewrite()
    remove_dead_code(model, store)
    if target.style.names_kernels:
        widen_channels(model)
    elif target.quantizes_early:
        hoist_quantization(model)
    return model


class _Rewriter:
    def __init__(
        self, store: Store, model: ir.Model, plan: Plan, fitted: Fitted, precisions: Precisions, target: Target
    ) -> None:
        self.plan, self.fitted, self.precisions, self.target = plan, fitted, precisions, target
        self.editor, self.emitter = Editor(model), EMITTERS[target.spelling]
        self.region = integer_region(plan, precisions, fitted.encodings, chains=target.integer_chains)
        encodings = fitted.encodings | {
            layer.source: fitted.encoding(layer.source, precisions[layer.name])
            for layer in plan.layers
            if precisions[layer.name].is_integer
        }
        self.eight_bit = EightBit(self.editor, plan, encodings, self.emitter.quantize, signed=target.symmetric)
        self.values, self.nodes = self.eight_bit.values, self.eight_bit.nodes
        self.weights = {
            name: (HeldBlocks if rounded.block else HeldWeight)(
                store, self.editor, self.emitter.float_weight, users[0], rounded
            )
            for name, users in plan.users().items()
            if any(precisions[layer.name].is_quantized for layer in users)
            for rounded in [fitted.weights[name, variant_for(fitted, users, precisions)]]
        }
        self.biases = {
            layer.name: bias_of(self.nodes[layer.node], layer.shape[layer.axis])[0]
            for layer in plan.layers
            if layer.kind in ("dense", "conv")
        }
        self.changes: dict[str, Change] = {}

    def rewrite(self) -> None:
        self._fold()
        for layer in self.plan.layers:
            if layer.writes in self.region.native and self.precisions[layer.name] == STATIC:
                # The kernel's result has its own encoding, so what was folded into the layer goes to its float copy.
                folded, result = self.changes.get(layer.name, UNCHANGED), self.nodes[layer.node].outputs[0]
                self.eight_bit.make_native(layer.writes, result, layer.clamp, folded)
                self._change_output(layer, self.fitted.encodings[layer.writes])
        for op in self.region.chain_ops:
            self.eight_bit.wire_outputs(op)
        for layer in self.plan.layers:
            self._rewrite_layer(layer)
        for op in self.region.chain_ops:
            self.eight_bit.wire_inputs(op)
        if not self.target.integer_chains:
            read = {layer.reads for layer in self.plan.layers if self.precisions[layer.name] == STATIC}
            for op in self.plan.skip_connections:
                self.eight_bit.wire_copies(op, self.region.entries - read)
        self._serve_other_readers()
        stack_siblings(self.editor)
        if self.region.native:
            spell_out_resizes(self.editor)

    def _fold(self) -> None:
        integer = [layer for layer in self.plan.layers if self.precisions[layer.name].is_integer]
        readers = {layer.node for layer in integer}
        outputs = {layer.output: layer for layer in self.plan.layers if layer.reads is not None}
        sinks = {
            index: find_sink(self.values[variable.value], variable, readers, outputs)
            for index in sorted({layer.source for layer in integer} - self.region.native)
            for variable in [self.plan.variables[index]]
        }
        for index, sink in sinks.items():
            if sink is None:
                continue
            folded = self.eight_bit.note_folded(index, sink)
            if not (folded.has_factors or folded.has_shifts):
                continue
            if isinstance(sink.maker, Layer):
                self._change_output(sink.maker, folded)
                self._rename(sink.maker)
            else:
                self._change_constants(sink.maker, folded)
            if sink.skip is not None:
                self._change_output(sink.skip, Encoding(1, 0, folded.factors, -folded.shifts))
                self._rename(sink.skip)

    def _change_output(self, layer: Layer, encoding: Encoding) -> None:
        self.changes[layer.name] = encoding.factors, encoding.shifts

    def _rename(self, layer: Layer) -> None:
        """A value that is no longer the source's must not pass for it."""
        name = self.values[layer.output].name = self.editor.namer.fresh(f"{layer.output}_normalized")
        note_rescaled(self.editor.model, layer.name, name, *self.changes[layer.name])

    def _change_constants(self, node: ir.Node, encoding: Encoding) -> None:
        write = self.editor.before(node)
        slot = int(tensor_of(node.inputs[1]) is not None)
        node.replace_input_with(
            slot, write.constant(np.asarray(constant_of(node.inputs[slot])) / encoding.factors, "scale")
        )
        if is_op(node, "LayerNormalization"):
            bias = constant_of(input_at(node, 2))
            node.resize_inputs(3)
            changed = ((0 if bias is None else bias) - encoding.shifts) / encoding.factors
            node.replace_input_with(2, write.constant(changed, "bias"))

    def _rewrite_layer(self, layer: Layer) -> None:
        node, precision = self.nodes[layer.node], self.precisions[layer.name]
        if not precision.is_quantized and layer.name not in self.changes:
            tag(node, layer.name)
        elif layer.kind == "table" and self.target.integer_tables:
            rows = self.weights[layer.weight].rows(self.editor.before(node), node.inputs[1])
            self.editor.take_over(node.outputs[0], rows)
        elif layer.kind in ("table", "stored"):
            node.replace_input_with(layer.slot, self.weights[layer.weight].floats)
        elif precision.in_blocks and isinstance(blocks := self.weights[layer.weight], HeldBlocks):
            blocks.multiply(self._site(layer), self.eight_bit.normalized(layer.source, node.inputs[0]))
        elif precision.is_integer:
            self.emitter.integer_layer(self._site(layer), self.weights[layer.weight], self.eight_bit)
        else:
            site = self._site(layer)
            weight = self._float_weight(site) if precision.is_quantized else self.values[layer.weight]
            if (site.gain != 1).any():
                weight = site.write("Mul", weight, along_outputs(layer, site.gain))
            float_operator(site, weight)

    def _float_weight(self, site: Site) -> ir.Value:
        """OpenVINO takes a dense weight's factors for a scale of each element. In bfloat16 that ends the process."""
        held, layer = self.weights[site.layer.weight], site.layer
        is_along_inputs = layer.kind == "dense" and layer.axis == held.owner.axis
        if not (self.target.quantizes_early and is_along_inputs and held.rounded.factors.size):
            return held.floats
        site.node.replace_input_with(0, site.write("Mul", site.node.inputs[0], 1 / held.rounded.factors))
        return held.with_factors

    def _site(self, layer: Layer) -> Site:
        precision, bias = self.precisions[layer.name], self.biases[layer.name]
        # Where the source adds no bias, one more operator would cost more than float compute can spare.
        if precision.is_integer or (precision == WEIGHTS and layer.has_bias):
            correction = self.fitted.corrections.get((layer.name, self.weights[layer.weight].rounded.variant))
            bias = bias if correction is None else np.add(bias, correction.bias(precision))
        factors, shifts = self.changes.get(layer.name, UNCHANGED)
        gain = np.broadcast_to(np.reciprocal(factors), bias.shape)
        return Site(self.editor, layer, self.nodes[layer.node], gain, (bias - shifts) * gain)

    def _serve_other_readers(self) -> None:
        """Whatever else reads a weight gets the INT8 one too, unless a layer keeps it in float anyway."""
        kept = {layer.weight for layer in self.plan.layers if not self.precisions[layer.name].is_quantized}
        for name, weight in self.weights.items():
            for reader, slot in list(self.values[name].uses()) if name not in kept else ():
                reader.replace_input_with(slot, weight.floats)
