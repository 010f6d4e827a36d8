"""The float graph with a switch on each source of error, so that one session can measure them all."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from calibrant.graph.constants import constant_of
from calibrant.graph.edit import Editor
from calibrant.graph.scopes import values_by_name, walk
from calibrant.quantization.conversions import denormalize, grid_of, normalize
from calibrant.quantization.cursor import Cursor, reroute
from calibrant.quantization.encoding import Encoding
from calibrant.quantization.plan import Plan, Variable
from calibrant.quantization.rounding import Floats
from calibrant.runtime.ort import open_graph, session_options
from calibrant.runtime.sessions import Run, session_run
from calibrant.store.graphs import get_graph
from calibrant.store.store import Ref, Store


class GatedGraph:
    """Weights are inputs of the graph, and each variable passes through an If that may round it."""

    def __init__(self, store: Store, graph: Ref, plan: Plan, encodings: Mapping[int, Encoding]) -> None:
        model = get_graph(store, graph)
        self._editor = Editor(model)
        self._idle: dict[str, NDArray[Any]] = {}
        self._dynamic = self._add_switch()
        self._switches = {index: self._add_switch() for index in encodings}
        values, nodes = values_by_name(model), {node.name: node for node in walk(model.graph)}
        for index, encoding in encodings.items():
            variable = plan.variables[index]
            gate = partial(self._gate, values[variable.value], variable, encoding, self._switches[index])
            if variable.axis == 1:
                reroute(values[variable.value], gate)
            else:
                gated = gate()
                for layer in plan.layers:
                    if layer.reads == index:
                        nodes[layer.node].replace_input_with(0, gated)
        for name in plan.users():
            self._lift(values[name])
        options = session_options()
        options.enable_mem_pattern = False
        self._run = session_run(open_graph(store, model, options))

    def rounding(self, variables: Collection[int], weights: Mapping[str, Floats], *, dynamic: bool = False) -> Run:
        """The model with these variables rounded, and these weights in place of its own."""
        switches = [self._switches[index] for index in variables] + [self._dynamic] * dynamic
        settings = self._idle | dict(weights) | {switch.name or "": np.array(True) for switch in switches}
        return lambda feeds: self._run(feeds | settings)

    def _add_switch(self) -> ir.Value:
        switch = ir.val(self._editor.namer.fresh("switch"), ir.DataType.BOOL, [])
        self._editor.model.graph.inputs.append(switch)
        self._idle[switch.name or ""] = np.array(False)
        return switch

    def _lift(self, weight: ir.Value) -> None:
        assert weight.graph is not None and weight.name and weight.const_value is not None
        self._idle[weight.name] = np.asarray(constant_of(weight))
        weight.type, weight.shape = ir.TensorType(ir.DataType.FLOAT), weight.const_value.shape
        del weight.graph.initializers[weight.name]
        weight.const_value = None
        self._editor.model.graph.inputs.append(weight)

    def _gate(self, value: ir.Value, variable: Variable, encoding: Encoding, switch: ir.Value) -> ir.Value:
        branches = {}
        for name in ("then_branch", "else_branch"):
            body = branches[name] = ir.Graph([], [], nodes=[], name=self._editor.namer.fresh(name))
            end = self._editor.add_node("Identity", [value], graph=body)
            end.outputs[0].type = ir.TensorType(ir.DataType.FLOAT)
            body.outputs.append(end.outputs[0])
        end = branches["then_branch"][0]
        write = Cursor(self._editor, "rounded", before=end)
        normalized = normalize(write, value, variable, encoding)
        found = write.node("DynamicQuantizeLinear", normalized, outputs=3).outputs[1:]
        # Where has no kernel for uint8.
        zero_point = write("Cast", found[1], to=int(ir.DataType.FLOAT))
        scale, zero_point = (
            write("Where", self._dynamic, dynamic, np.float32(static))
            for dynamic, static in zip((found[0], zero_point), grid_of(encoding), strict=True)
        )
        grid = scale, write("Cast", zero_point, to=int(ir.DataType.UINT8))
        rounded = write("DequantizeLinear", write("QuantizeLinear", normalized, *grid), *grid)
        end.replace_input_with(0, denormalize(write, rounded, variable, encoding))
        return Cursor.following(self._editor, value)("If", switch, **branches)
