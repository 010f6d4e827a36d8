"""Names the nodes that have no name, so that plans and reports can refer to each."""

import onnx_ir as ir

from calibrant.graph.names import make_names_unique
from calibrant.store.objects import Store


def unique_names(model: ir.Model, store: Store) -> None:
    make_names_unique(model)
