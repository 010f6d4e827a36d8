"""Runs a float graph so that it also returns values from inside, bodies included.

A value in a body is appended to a sequence that is threaded out through each If and Loop around it. So a branch
that is not taken gives nothing, and a loop gives one array for each iteration, whatever their shapes.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import onnx_ir as ir

from calibrant.arrays import Array, Feeds
from calibrant.data.feed_source import FeedSource
from calibrant.graph.edit import Editor
from calibrant.graph.parts import open_parts
from calibrant.graph.replay.session import Replay
from calibrant.graph.scopes import bodies, values_by_name, walk
from calibrant.quant.calibrate.scans import scans_to_loops
from calibrant.records import Ref
from calibrant.runtime.ort import open_graph, session_options
from calibrant.runtime.protocol import Session
from calibrant.store.graphs import get_graph
from calibrant.store.objects import Store

Seen = dict[str, list[Array]]


class Probed(NamedTuple):
    values: Seen
    shapes: Seen
    """Each has one array for each time that it was computed."""
    outputs: list[Array]
    """What a source that makes feeds gave."""


class Probe:
    def __init__(
        self,
        store: Store,
        graph: Ref,
        *,
        values: Iterable[str],
        shapes: Iterable[str] = (),
        source: FeedSource | None = None,
        threads: int = 0,
    ) -> None:
        model = get_graph(store, graph)
        replay = Replay(model)
        self._editor = Editor(model)
        scans_to_loops(self._editor)
        self._owners = {body: node for node in walk(model.graph) for body in bodies(node)}
        self._named = values_by_name(model)
        self._values = {name: self._expose(self._named[name], ir.DataType.FLOAT) for name in dict.fromkeys(values)}
        self._shapes = {name: self._expose(self._shape_of(name), ir.DataType.INT64) for name in dict.fromkeys(shapes)}
        self._source = source or FeedSource()
        self._names = [output.name for output in model.graph.outputs]
        # The model's own outputs may be large, and only a source that makes feeds of them needs them.
        wanted = set(self._names) if self._source.outputs else {*self._values.values(), *self._shapes.values()}

        def open_one(part: ir.Model) -> Session:
            options = session_options(threads)
            # Packing would hold a second copy of each weight, and memory patterns one plan for each batch shape.
            options.add_session_config_entry("session.disable_prepacking", "1")
            options.enable_mem_pattern = False
            session, outputs = open_graph(store, part, options), [output.name for output in part.graph.outputs]
            names = [name for name in outputs if name in wanted]

            def run(feeds: Feeds) -> list[Any]:
                # Asked for nothing, the runtime would give every output.
                results = dict(zip(names, session.run(names, feeds) if names else [], strict=True))
                return [results.get(name) for name in outputs]

            return run

        self._session = replay.session(open_parts(model, open_one))

    def run(self, feeds: Feeds) -> Probed:
        lists: Seen = {port: [] for each in (self._values, self._shapes) for port in each.values()}

        def watched(fed: Feeds) -> list[Array]:
            results: list[Any] = self._session(fed)
            for name, seen in zip(self._names, results, strict=True):
                if name in lists and seen is not None:
                    lists[name] += seen if isinstance(seen, list) else [seen]
            return results

        outputs = self._source.drive(watched)(feeds)
        values, shapes = ({name: lists[port] for name, port in each.items()} for each in (self._values, self._shapes))
        return Probed(values, shapes, outputs)

    def _shape_of(self, name: str) -> ir.Value:
        return self._append(self._named[name].graph, "Shape", [self._named[name]])

    def _expose(self, value: ir.Value, dtype: ir.DataType) -> str:
        main, scope = self._editor.model.graph, value.graph
        if scope is not main:
            value = self._thread(value, dtype)
        elif value.producer() is None:
            value = self._append(main, "Identity", [value])
        value.type = value.type or ir.TensorType(dtype)
        if not value.is_graph_output():
            main.outputs.append(value)
        return value.name or ""

    def _thread(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        kind = ir.SequenceType(ir.TensorType(dtype))
        path: list[ir.Graph] = []
        scope = value.graph
        while scope in self._owners:
            path.insert(0, scope)
            scope = self._owners[scope].graph
        entering = [self._editor.before(self._owners[path[0]], "seen")("SequenceEmpty", dtype=int(dtype))]
        for body in path:
            owner, sequence = self._owners[body], entering[-1]
            if owner.op_type == "Loop":
                owner.resize_inputs(len(owner.inputs) + 1)
                owner.replace_input_with(len(owner.inputs) - 1, sequence)
                sequence = ir.Value(name=self._editor.namer.fresh("seen"), type=kind)
                body.inputs.append(sequence)
            entering.append(sequence)
        leaving = self._append(path[-1], "SequenceInsert", [entering[-1], value])
        for body, before in zip(reversed(path), reversed(entering[1:]), strict=True):
            leaving.type = kind
            leaving = self._leave(body, leaving, before)
        leaving.type = kind
        return leaving

    def _leave(self, body: ir.Graph, sequence: ir.Value, unchanged: ir.Value) -> ir.Value:
        """Returns the sequence from the body, and gives it as its owner's scope sees it."""
        owner = self._owners[body]
        # A Loop's carried values come before its scanned ones.
        place = len(owner.inputs) - 3 if owner.op_type == "Loop" else len(owner.outputs)
        for each in bodies(owner):
            result = sequence if each is body else self._append(each, "Identity", [unchanged])
            result.type = sequence.type
            each.outputs.insert(place + (owner.op_type == "Loop"), result)
        return self._insert_output(owner, place)

    def _insert_output(self, node: ir.Node, place: int) -> ir.Value:
        """Outputs can only be appended, so those after `place` each hand their role to the next."""
        node.resize_outputs(len(node.outputs) + 1)
        node.outputs[-1].name = self._editor.namer.fresh("seen")
        for index in range(len(node.outputs) - 1, place, -1):
            old, new = node.outputs[index - 1], node.outputs[index]
            self._named[old.name or ""] = new
            self._editor.replace(old, new, rename=True)
            old.name, old.type, old.shape = self._editor.namer.fresh("seen"), None, None
        return node.outputs[place]

    def _append(self, graph: ir.Graph | None, op: str, inputs: list[ir.Value]) -> ir.Value:
        return self._editor.at_end(graph, "seen")(op, *inputs)
