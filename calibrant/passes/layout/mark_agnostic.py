"""Marks the ports that take any layout and element type, for Transpose removal and scale sharing to read."""

import onnx_ir as ir

from calibrant.graph.agnostic import mark_ports
from calibrant.store.objects import Store


def mark_agnostic(model: ir.Model, store: Store) -> None:
    mark_ports(model)
