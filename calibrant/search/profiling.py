"""Times an emitted graph's layers with its runtime's profiler."""

import json
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx_ir as ir

from calibrant.arrays import Array, Feeds
from calibrant.data.feed_source import Workload
from calibrant.graph.parts import is_joined, open_parts
from calibrant.graph.scopes import is_op, sole_reader, walk
from calibrant.quant.spec.tags import layers_of, tagged_names
from calibrant.runtime.ort import open_graph, session_options
from calibrant.runtime.protocol import Session
from calibrant.store.graphs import put_graph
from calibrant.store.objects import Store

FEWEST_RUNS, MOST_RUNS, SECONDS = 2, 10, 0.25
FUSED_ACTIVATIONS = ("Relu", "Clip", "LeakyRelu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh")
LABEL = re.compile(r"<layer (\d+)>")


@dataclass(frozen=True)
class Times:
    """Seconds in one run."""

    total: float
    layers: dict[str, float]
    quantizing: float


def profile_layers(store: Store, model: ir.Model, workloads: Sequence[Workload], threads: int) -> list[Times]:
    """Of each workload. Changes the model's names."""
    labels, current = _label(model), 0
    with TemporaryDirectory(dir=store.scratch) as folder:
        sessions: list[tuple[Any, list[int]]] = []

        def open_one(part: ir.Model) -> Session:
            options = session_options(threads)
            options.enable_profiling, options.profile_file_prefix = True, str(Path(folder, f"profile{len(sessions)}"))
            session, served = open_graph(store, part, options), list[int]()
            sessions.append((session, served))

            def run(feeds: Feeds) -> list[Array]:
                served.append(current)
                return list(session.run(None, feeds))

            return run

        run, runs = open_parts(model, open_one), [0] * len(workloads)
        for current, workload in enumerate(workloads):
            for each in _repeated(workload.runs):
                for feeds in each:
                    run(feeds)
                runs[current] += 1
        events: list[list[Any]] = [[] for _ in workloads]
        for session, served in sessions:
            for event in json.loads(Path(session.end_profiling()).read_bytes(), strict=False):
                if event["name"] == "model_run":
                    served.pop(0)
                elif event["cat"] == "Node" and event["args"].get("op_name") not in ("If", "Loop", "Scan", None):
                    events[served[0]].append(event)
    return [_times(each, count, labels) for each, count in zip(events, runs, strict=True)]


def profile_in_openvino(store: Store, model: ir.Model, workloads: Sequence[Workload], threads: int) -> list[Times]:
    """It quantizes inside the kernel before, so that has no time of its own."""
    from calibrant.runtime.openvino import MULTIPLYING_LAYERS, time_kernels

    [workload], names, by_layer = workloads, tagged_names(model), defaultdict[str, float](float)
    # The first run compiles kernels, and may use up all the time.
    feeds = chain([workload.runs[0]] * FEWEST_RUNS, _repeated(workload.runs[0]))
    timed = time_kernels(store.path(put_graph(store, model)), feeds, threads)
    for kernel, seconds in timed:
        layers = {layer for name in kernel.names for layer in names.get(name, ())}
        for layer in layers if kernel.op in MULTIPLYING_LAYERS else ():
            by_layer[layer] += seconds / len(layers)
    return [Times(sum(seconds for _, seconds in timed), dict(by_layer), 0)]


def _repeated[Item](item: Item) -> Iterator[Item]:
    """As often as a profile needs."""
    deadline = time.perf_counter() + SECONDS
    for count in range(MOST_RUNS):
        if count < FEWEST_RUNS or time.perf_counter() < deadline:
            yield item


def _times(events: list[Any], runs: int, labels: list[tuple[str, ...]]) -> Times:
    # A node in a loop has many events in a run: its best time stands for each.
    best: dict[tuple[str, str], float] = {}
    visits = Counter[tuple[str, str]]()
    for event in events:
        node = event["name"], event["args"]["op_name"]
        best[node] = min(best.get(node, event["dur"]), event["dur"])
        visits[node] += 1
    seconds = {node: best[node] * count / runs / 1e6 for node, count in visits.items()}
    by_layer = {layer: 0.0 for layers in labels for layer in layers}
    for (name, _), spent in seconds.items():
        for layer in (layers := labels[int(found[1])] if (found := LABEL.search(name)) else ()):
            by_layer[layer] += spent / len(layers)
    quantizing = sum(spent for (_, op), spent in seconds.items() if op == "QuantizeLinear")
    return Times(sum(seconds.values()), by_layer, quantizing)


def _label(model: ir.Model) -> list[tuple[str, ...]]:
    """Numbers each node's layers in the names that fused kernels are named after. The profiler escapes no others."""
    numbers: dict[tuple[str, ...], int] = {}
    nodes = list(walk(model.graph))
    # Parts are told apart by the names of their outputs.
    kept = set(model.graph.outputs if is_joined(model) else ())
    for place, node in enumerate(nodes):
        node.name = f"node {place}"
        for slot, output in enumerate(node.outputs):
            if output not in kept:
                output.name = output.name and f"output {slot} of {node.name}"
    for node in nodes:
        if layers := tuple(layers_of(node)):
            label = f"<layer {numbers.setdefault(layers, len(numbers))}>"
            node.name = f"{label}{node.name}"
            reader = sole_reader(node.outputs[0])
            for each in (node, *([reader] if reader and is_op(reader, *FUSED_ACTIVATIONS) else [])):
                if each.outputs[0] not in kept:
                    each.outputs[0].name = f"{label}{each.outputs[0].name}"
    return list(numbers)
