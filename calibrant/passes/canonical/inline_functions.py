"""Replaces each call of a local function by a copy of its nodes, so that every layer has its own statistics."""

import onnx_ir as ir

from calibrant.graph.functions import inline_calls
from calibrant.store.objects import Store


def inline_functions(model: ir.Model, store: Store) -> None:
    inline_calls(model)
