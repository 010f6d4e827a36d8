"""Turns Constant nodes into initializers, so that a constant has one spelling."""

import onnx_ir as ir

from calibrant.graph.constant_nodes import lift_literals
from calibrant.store.objects import Store


def lift_constants(model: ir.Model, store: Store) -> None:
    lift_literals(model)
