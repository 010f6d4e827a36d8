"""Times an emitted graph's layers with ONNX Runtime's profiler."""

import json
import re
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx_ir as ir

from calibrant.arrays import Feeds
from calibrant.graph.parts import is_joined, open_parts
from calibrant.graph.scopes import is_op, sole_reader, walk
from calibrant.quant.spec.tags import LAYER
from calibrant.runtime.ort import open_graph, session_options
from calibrant.runtime.protocol import Session
from calibrant.store.objects import Store

FEWEST_RUNS, MOST_RUNS, SECONDS = 2, 20, 0.5
FUSED_ACTIVATIONS = ("Relu", "Clip", "LeakyRelu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh")
LABEL = re.compile(r"<layer (\d+)>")


@dataclass(frozen=True)
class Times:
    """Seconds in one run."""

    total: float
    layers: dict[str, float]
    quantizing: float


def profile_layers(store: Store, model: ir.Model, feeds: Sequence[Feeds], threads: int) -> Times:
    """Changes the model's names."""
    layers = _label(model)
    with TemporaryDirectory(dir=store.scratch) as folder:
        sessions: list[Any] = []

        def open_one(part: ir.Model) -> Session:
            options = session_options(threads)
            options.enable_profiling, options.profile_file_prefix = True, str(Path(folder, f"profile{len(sessions)}"))
            sessions.append(open_graph(store, part, options))
            return partial(sessions[-1].run, None)

        run, runs = open_parts(model, open_one), 0
        deadline = time.perf_counter() + SECONDS
        while runs < FEWEST_RUNS or (runs < MOST_RUNS and time.perf_counter() < deadline):
            for each in feeds:
                run(each)
            runs += 1
        profiles = (json.loads(Path(session.end_profiling()).read_bytes(), strict=False) for session in sessions)
        events = [event for profile in profiles for event in profile]
    # A node in a loop has many events in a run: its best time stands for each.
    best: dict[tuple[str, str], float] = {}
    visits = Counter[tuple[str, str]]()
    for event in events:
        if event["cat"] == "Node" and event["args"].get("op_name") not in ("If", "Loop", "Scan", None):
            node = event["name"], event["args"]["op_name"]
            best[node] = min(best.get(node, event["dur"]), event["dur"])
            visits[node] += 1
    seconds = {node: best[node] * count / runs / 1e6 for node, count in visits.items()}
    by_layer = dict.fromkeys(layers, 0.0)
    for (name, _), spent in seconds.items():
        if found := LABEL.search(name):
            by_layer[layers[int(found[1])]] += spent
    quantizing = sum(spent for (_, op), spent in seconds.items() if op == "QuantizeLinear")
    return Times(sum(seconds.values()), by_layer, quantizing)


def _label(model: ir.Model) -> list[str]:
    """Puts each layer's number into the names that fused kernels are named after. The profiler escapes no others."""
    numbers: dict[str, int] = {}
    nodes = list(walk(model.graph))
    # Parts are told apart by the names of their outputs.
    kept = set(model.graph.outputs if is_joined(model) else ())
    for place, node in enumerate(nodes):
        node.name = f"node {place}"
        for slot, output in enumerate(node.outputs):
            if output not in kept:
                output.name = output.name and f"output {slot} of {node.name}"
    for node in nodes:
        if LAYER in node.metadata_props:
            label = f"<layer {numbers.setdefault(node.metadata_props[LAYER], len(numbers))}>"
            node.name = f"{label}{node.name}"
            reader = sole_reader(node.outputs[0])
            for each in (node, *([reader] if reader and is_op(reader, *FUSED_ACTIVATIONS) else [])):
                if each.outputs[0] not in kept:
                    each.outputs[0].name = f"{label}{each.outputs[0].name}"
    return list(numbers)
