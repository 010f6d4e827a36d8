"""What a node was called in the source model, so that users can name it after any rewrite."""

import fnmatch
import glob
import json
import re
from collections.abc import Iterable, Mapping

import onnx_ir as ir

from calibrant.graph.operators import WEIGHT_CARRIERS
from calibrant.graph.scopes import is_op, walk

# All metadata that Calibrant adds has this prefix, and is left out of exported models.
METADATA_PREFIX = "calibrant."
ORIGINS = f"{METADATA_PREFIX}origins"
MOST_CARRIERS = 8


def origins_of(node: ir.Node) -> tuple[str, ...]:
    """The names of the source nodes that this one came from, of their outputs and of their weights."""
    recorded = node.metadata_props.get(ORIGINS)
    return _own_names(node) if recorded is None else tuple(json.loads(recorded))


def matches(origins: Iterable[str], patterns: Iterable[str]) -> bool:
    """Whether a pattern covers one of the names in full. Only `*` is special: real names hold brackets and dots."""
    expressions = [_expression(pattern) for pattern in patterns]
    return any(expression.fullmatch(name) for name in origins for expression in expressions)


def inherit(new_node: ir.Node, *old_nodes: ir.Node) -> None:
    """Adds the old nodes' origins to those recorded on the new one."""
    sources = (new_node, *old_nodes) if ORIGINS in new_node.metadata_props else old_nodes
    _record(new_node, (name for node in sources for name in origins_of(node)))


def record_origins(model: ir.Model, names_in_file: Mapping[str, str]) -> None:
    """Marks each node of a source model as its own origin. A repaired name counts under both spellings."""
    for node in walk(model.graph):
        _record(node, (spelling for name in _own_names(node) for spelling in (names_in_file.get(name, name), name)))


def _expression(pattern: str) -> re.Pattern[str]:
    return re.compile(fnmatch.translate("*".join(map(glob.escape, pattern.split("*")))))


def _record(node: ir.Node, names: Iterable[str]) -> None:
    node.metadata_props[ORIGINS] = json.dumps(list(dict.fromkeys(names)), separators=(",", ":"))


def _own_names(node: ir.Node) -> tuple[str, ...]:
    weights = (name for value in node.inputs for name in _weight_names(value))
    names = (node.name, *(value.name for value in node.outputs), *weights)
    return tuple(dict.fromkeys(name for name in names if name))


def _weight_names(value: ir.Value | None) -> list[str | None]:
    """A weight's name, and those it takes on the way through Reshape, Cast and the like."""
    names: list[str | None] = []
    while value is not None and len(names) <= MOST_CARRIERS:
        names.append(value.name)
        producer = value.producer()
        if value.is_initializer() or is_op(producer, "Constant"):
            return names
        value = producer.inputs[0] if producer is not None and is_op(producer, *WEIGHT_CARRIERS) else None
    return []
