"""The float graph with a switch on each source of error, so that one session can measure them all."""

from collections.abc import Callable, Collection

import numpy as np
import onnx_ir as ir

from calibrant.arrays import Array, Feeds
from calibrant.graph.constants import constant_of
from calibrant.graph.edit import Editor
from calibrant.graph.parts import is_joined, open_parts
from calibrant.graph.replay.session import Replay
from calibrant.graph.scopes import values_by_name, walk
from calibrant.graph.shapes.inference import doubting_outputs
from calibrant.quant.emit.conversions import denormalize, normalize
from calibrant.quant.emit.layers import set_bias
from calibrant.quant.emit.weights import restore
from calibrant.quant.plan.layers import bias_of
from calibrant.quant.spec.encoding import Encoding
from calibrant.quant.spec.fit import Fitted, Rounded
from calibrant.quant.spec.plan import Layer, Plan, Variable
from calibrant.quant.spec.precision import STATIC
from calibrant.records import Ref
from calibrant.runtime.ort import open_graph, session_options, session_run
from calibrant.runtime.protocol import Session
from calibrant.runtime.workers import THREADS_EACH
from calibrant.search.resuming import Resuming
from calibrant.store.graphs import get_graph
from calibrant.store.objects import Store


class SwitchedGraph:
    """Weights and biases are inputs of the graph, and each variable passes through an If that may round it."""

    def __init__(self, store: Store, graph: Ref, plan: Plan, fitted: Fitted, *, generates: bool = False) -> None:
        model = get_graph(store, graph)
        replay = Replay(model)
        self._store, self._fitted, self._users, self._editor = store, fitted, plan.users(), Editor(model)
        self._idle: dict[str, Array] = {}
        self._switches = {index: self._add_input(np.array(False)) for index in fitted.encodings}
        self._biases: dict[Layer, str] = {}
        nodes = {node.name: node for node in walk(model.graph)}
        for layer in plan.layers:
            if layer.reads is not None and layer.has_bias:
                bias = self._add_input(bias_of(nodes[layer.node], layer.shape[layer.axis])[0])
                self._biases[layer] = bias.name or ""
                set_bias(self._editor, layer, nodes[layer.node], bias)
        values = values_by_name(model)
        # Conv variables come first, so a dense layer's input is looked up after they have been rerouted.
        for index, encoding in fitted.encodings.items():
            variable, readers = plan.variables[index], [nodes[each.node] for each in plan.layers if each.reads == index]
            value = values[variable.value] if variable.axis == 1 else readers[0].inputs[0]
            assert value is not None
            uses = value.uses()
            switched = self._switched(value, variable, encoding, self._switches[index])
            if variable.axis == 1:
                self._editor.replace(value, switched, uses=uses, rename=True)
            for reader in readers:
                reader.replace_input_with(0, switched)
        for name in self._users:
            self._lift(values[name])
        self._run: Callable[[Feeds, Feeds], list[Array]]
        # An output's declared size may be outdated, and is enforced where it becomes an input.
        with doubting_outputs(model):
            # These are never fed the same twice, or need the whole model to be fed at all.
            if generates or replay.is_needed or is_joined(model):
                whole = replay.session(open_parts(model, self._open))
                self._run = lambda feeds, changes: whole(feeds | self._idle | changes)
            else:
                self._run = Resuming(model, self._idle, self._open)

    def _open(self, part: ir.Model) -> Session:
        options = session_options(THREADS_EACH)
        options.enable_mem_pattern = False
        return session_run(open_graph(self._store, part, options))

    def rounding(self, variables: Collection[int], weights: Collection[Rounded]) -> Session:
        """The model with these variables and weights rounded, and its biases corrected for that."""
        switches = [self._switches[index] for index in variables]
        settings: Feeds = {switch.name or "": np.array(True) for switch in switches}
        settings |= {each.weight: restore(self._store, self._users[each.weight][0], each) for each in weights}
        variants, corrections = {each.weight: each.variant for each in weights}, self._fitted.corrections
        for layer, bias in self._biases.items():
            if layer.weight in variants and (correction := corrections.get((layer.name, variants[layer.weight]))):
                settings[bias] = self._idle[bias] + correction.weight_bias
            if layer.reads in variables and (correction := corrections.get((layer.name, STATIC))):
                settings[bias] = settings.get(bias, self._idle[bias]) + correction.input_bias
        return lambda feeds: self._run(feeds, settings)

    def _add_input(self, idle: Array) -> ir.Value:
        value = ir.val(self._editor.namer.fresh("setting"), ir.DataType.from_numpy(idle.dtype), idle.shape)
        self._editor.model.graph.inputs.append(value)
        self._idle[value.name or ""] = idle
        return value

    def _lift(self, weight: ir.Value) -> None:
        assert weight.graph is not None and weight.name
        self._idle[weight.name] = np.asarray(constant_of(weight))
        weight.type, weight.shape = ir.TensorType(ir.DataType.FLOAT), ir.Shape(self._idle[weight.name].shape)
        del weight.graph.initializers[weight.name]
        weight.const_value = None
        self._editor.model.graph.inputs.append(weight)

    def _switched(self, value: ir.Value, variable: Variable, encoding: Encoding, switch: ir.Value) -> ir.Value:
        branches = {name: ir.Graph([], [], nodes=[], name=name) for name in ("then_branch", "else_branch")}
        write = self._editor.at_end(branches["then_branch"], "rounded")
        normalized, scales = normalize(write, value, variable, encoding), encoding.scales()
        rounded = write("DequantizeLinear", write("QuantizeLinear", normalized, *scales), *scales)
        for body, result in zip(
            branches.values(), (denormalize(write, rounded, variable, encoding), value), strict=True
        ):
            body.outputs.append(self._editor.at_end(body, "switched")("Identity", result))
            body.outputs[0].type = ir.TensorType(ir.DataType.FLOAT)
        switched = self._editor.after(value)("If", switch, **branches)
        switched.type = ir.TensorType(ir.DataType.FLOAT)
        return switched
