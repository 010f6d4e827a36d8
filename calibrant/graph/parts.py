"""Several model files as one graph whose parts lie side by side, so that every step treats a folder as one model.

The parts share nothing but constants. All but the first have their file's name before each of their own names.
"""

from collections.abc import Callable, Mapping
from functools import partial
from operator import add, methodcaller
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from pydantic import TypeAdapter

from calibrant.errors import InputError
from calibrant.graph.edit import Editor, drop_if_unread
from calibrant.graph.names import make_names_unique
from calibrant.graph.origins import METADATA_PREFIX
from calibrant.graph.replay.session import Replay, may_need_replay
from calibrant.graph.scopes import defined_values, is_read, scopes, values_read, walk
from calibrant.records import Record
from calibrant.runtime.protocol import Session, open_model
from calibrant.store.graphs import put_graph
from calibrant.store.map_types import load_graph
from calibrant.store.objects import Store

PARTS = f"{METADATA_PREFIX}parts"


class Part(Record):
    file: str
    prefix: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    """Both as the joined graph names them."""
    metadata: dict[str, str]


def parts_of(model: ir.Model) -> tuple[Part, ...]:
    """Empty for a model of one file."""
    return TypeAdapter(tuple[Part, ...]).validate_json(model.metadata_props[PARTS]) if is_joined(model) else ()


def is_joined(model: ir.Model) -> bool:
    return PARTS in model.metadata_props


def join(models: Mapping[str, ir.Model]) -> ir.Model:
    """From models by file name, which are used up. Data is fed to the first."""
    joined, parts = next(iter(models.values())), []
    for file, model in models.items():
        graph, prefix = model.graph, "" if model is joined else f"{file}:"
        if prefix:
            _rename(model, partial(add, prefix))
        inputs, outputs = (tuple(value.name or "" for value in side) for side in (graph.inputs, graph.outputs))
        own = {key: text for key, text in model.metadata_props.items() if not key.startswith(METADATA_PREFIX)}
        parts.append(Part(file=file, prefix=prefix, inputs=inputs, outputs=outputs, metadata=own))
        if prefix:
            _absorb(joined, model, file)
    joined.metadata_props[PARTS] = TypeAdapter(list[Part]).dump_json(parts).decode()
    return joined


def split(model: ir.Model) -> dict[str, ir.Model]:
    """By file name, each part of a joined model with the inputs and outputs that its file had."""
    files = {}
    for part in parts_of(model):
        piece = files[part.file] = _alone(model, part)
        _rename(piece, methodcaller("removeprefix", part.prefix))
        make_names_unique(piece)
        piece.metadata_props.clear()
        piece.metadata_props.update(part.metadata)
    return files


def open_parts(model: ir.Model, open_one: Callable[[ir.Model], Session]) -> Session:
    """A session that runs the part whose inputs it is fed. The other parts' outputs are None.

    Inputs and outputs that were added since the join go with each part that they belong to.
    """
    if not is_joined(model):
        return open_one(model)
    places = {output.name: place for place, output in enumerate(model.graph.outputs)}
    opened = []
    for part in parts_of(model):
        piece = _alone(model, part)
        inputs, outputs = ([value.name or "" for value in side] for side in (piece.graph.inputs, piece.graph.outputs))
        opened.append((inputs, outputs, open_one(piece)))

    def run(feeds: dict[str, Any]) -> list[Any]:
        inputs, outputs, session = next(each for each in opened if all(name in feeds for name in each[0]))
        results: list[Any] = [None] * len(places)
        for name, result in zip(outputs, session({name: feeds[name] for name in inputs}), strict=True):
            results[places[name]] = result
        return results

    return run


def open_stored(store: Store, path: Path, open_file: Callable[[Path], Session], seed: int | None = None) -> Session:
    """Opens a graph of the store, or any model file. Each part of a joined one is opened as a file of its own.

    Its runs can be repeated: see `Replay`. With a `seed`, all batches get the same noise.
    """
    proto = onnx.load(path, load_external_data=False)
    has_parts = any(entry.key == PARTS for entry in proto.metadata_props)
    if not (has_parts or may_need_replay(proto)):
        return open_file(path)
    replay = Replay(model := load_graph(path.resolve()))
    if not (has_parts or replay.is_needed):
        return open_file(path)
    return replay.session(open_parts(model, lambda part: open_file(store.path(put_graph(store, part)))), seed)


def open_in_runtime(store: Store, path: Path, runtime: str, threads: int = 0, *, spin: bool = False) -> Session:
    return open_stored(store, path, partial(open_model, runtime=runtime, threads=threads, spin=spin))


def _absorb(joined: ir.Model, model: ir.Model, file: str) -> None:
    for domain, version in model.opset_imports.items():
        if joined.opset_imports.setdefault(domain, version) != version:
            raise InputError(f"{file} has another opset than the folder's other files. Export them all in one go.")
    if not joined.functions.keys().isdisjoint(model.functions):
        raise InputError(f"{file} defines functions that another file does too. Export the model without functions.")
    joined.functions.update(model.functions)
    joined.ir_version = max(joined.ir_version, model.ir_version)
    graph = model.graph
    inputs, outputs, weights, nodes = [*graph.inputs], [*graph.outputs], [*graph.initializers.values()], [*graph]
    for side in (graph.inputs, graph.outputs, graph.initializers):
        side.clear()
    graph.remove(nodes)
    joined.graph.inputs.extend(inputs)
    for weight in weights:
        joined.graph.initializers.add(weight)
    joined.graph.extend(nodes)
    joined.graph.outputs.extend(outputs)


def _rename(model: ir.Model, renamed: Callable[[str], str]) -> None:
    """Lengths too: two files' axes of one name need not be equal. Only a port gets a name that is taken."""
    values = [value for graph in scopes(model.graph) for value in defined_values(graph) if value.name]
    taken = {value.name for value in values}
    ports = {*model.graph.inputs, *model.graph.outputs}
    # Longest first: a written file may have both `x` and `prefix:x`, and the latter makes room.
    for value in sorted(values, key=lambda value: -len(value.name or "")):
        if (name := renamed(value.name or "")) not in taken or value in ports:
            taken.discard(value.name)
            taken.add(name)
            value.name = name
        if value.shape is not None:
            sizes = (size if isinstance(size, int) else size.value and renamed(size.value) for size in value.shape)
            value.shape = ir.Shape(list(sizes))
    taken = {node.name for node in walk(model.graph)}
    for node in sorted(walk(model.graph), key=lambda node: -len(node.name or "")):
        if node.name and renamed(node.name) not in taken:
            taken.discard(node.name)
            node.name = renamed(node.name)


def _alone(model: ir.Model, part: Part) -> ir.Model:
    piece = model.clone()
    graph, others = piece.graph, [each for each in parts_of(model) if each != part]
    names = {name for other in others for name in (*other.inputs, *other.outputs)}
    foreign = {value for value in graph.inputs if value.name in names}
    for node in graph:
        if not foreign.isdisjoint(values_read(node)):
            foreign.update(node.outputs)
    kept = [output for output in graph.outputs if output not in foreign and output.name not in names]
    graph.outputs.clear()
    graph.outputs.extend(kept)
    Editor(piece).prune(*graph)
    for weight in list(graph.initializers.values()):
        drop_if_unread(weight)
    for value in list(graph.inputs):
        if not is_read(value) and value.name not in part.inputs:
            graph.inputs.remove(value)
    del piece.metadata_props[PARTS]
    return piece
