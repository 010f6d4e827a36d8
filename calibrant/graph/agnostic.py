"""Ports that take any layout and element type: those of Identity, and the data ports of If, Loop and Scan.

Such a port only hands a tensor on. The values on all its sides must share one format, and any format will do.
"""

import json
from typing import NamedTuple

import onnx_ir as ir

from calibrant.graph.origins import METADATA_PREFIX
from calibrant.graph.scopes import bodies, is_op, walk

MARK = f"{METADATA_PREFIX}agnostic"


class AgnosticPort(NamedTuple):
    """One way through a node, by position: of its own input and output, and of those of each of its bodies."""

    input: int | None = None
    body_input: int | None = None
    body_output: int | None = None
    output: int | None = None
    stacked: bool = False
    """The outer value is a stack of the inner ones, so it has one more axis."""

    def values(self, node: ir.Node) -> list[ir.Value]:
        sides = [
            (node.inputs, self.input),
            *((body.inputs, self.body_input) for body in bodies(node)),
            *((body.outputs, self.body_output) for body in bodies(node)),
            (node.outputs, self.output),
        ]
        found = (values[index] for values, index in sides if index is not None and index < len(values))
        return [value for value in found if value is not None and value.name]


def mark_ports(model: ir.Model) -> None:
    """Records the agnostic ports on each node. The model's outputs, conditions and trip counts keep their formats."""
    fixed = {*model.graph.outputs, *(value for node in walk(model.graph) for value in _controls(node))}
    for node in walk(model.graph):
        node.metadata_props.pop(MARK, None)
        # An input can be converted on its way in, whatever else reads it.
        ports = [port for port in _data_ports(node) if fixed.isdisjoint(port._replace(input=None).values(node))]
        if ports:
            node.metadata_props[MARK] = json.dumps(ports, separators=(",", ":"))


def marked_ports(node: ir.Node) -> list[AgnosticPort]:
    return [AgnosticPort(*fields) for fields in json.loads(node.metadata_props.get(MARK, "[]"))]


def _controls(node: ir.Node) -> list[ir.Value | None]:
    if is_op(node, "Loop"):
        body = bodies(node)[0]
        return [*node.inputs[:2], *body.inputs[:2], *body.outputs[:1]]
    return [node.inputs[0]] if is_op(node, "If") else []


def _data_ports(node: ir.Node) -> list[AgnosticPort]:
    if is_op(node, "Identity"):
        return [AgnosticPort(input=0, output=0)]
    outputs = range(len(node.outputs))
    if is_op(node, "If"):
        return [AgnosticPort(body_output=index, output=index) for index in outputs]
    if is_op(node, "Loop"):
        carried = len(bodies(node)[0].inputs) - 2
        return [
            *(AgnosticPort(index + 2, index + 2, index + 1, index) for index in range(carried)),
            *(AgnosticPort(body_output=index + 1, output=index, stacked=True) for index in outputs[carried:]),
        ]
    if is_op(node, "Scan"):
        carried = len(node.inputs) - node.attributes.get_int("num_scan_inputs", 0)
        return [
            *(AgnosticPort(index, index, index, index) for index in range(carried)),
            *(AgnosticPort(input=index, body_input=index, stacked=True) for index in range(carried, len(node.inputs))),
            *(AgnosticPort(body_output=index, output=index, stacked=True) for index in outputs[carried:]),
        ]
    return []
