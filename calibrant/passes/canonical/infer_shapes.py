"""Records the type and shape of every value, for the steps that follow the passes."""

import onnx_ir as ir

from calibrant.graph.shapes import inference as shapes
from calibrant.store.objects import Store


def infer_shapes(model: ir.Model, store: Store) -> None:
    shapes.infer_shapes(model)
