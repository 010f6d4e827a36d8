"""Brings old models to the opset that has LayerNormalization and per-channel quantization."""

import onnx_ir as ir

from calibrant.graph.opsets import LOWEST_OPSET, raise_opset_to
from calibrant.store.objects import Store


def raise_opset(model: ir.Model, store: Store) -> None:
    raise_opset_to(model, LOWEST_OPSET)
