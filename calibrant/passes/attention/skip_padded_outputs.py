"""`skip-padding` for a model that returns every token. It changes outputs: padded tokens give zeros."""

import onnx_ir as ir

from calibrant.passes.attention.skip_padding import pack_tokens
from calibrant.store.objects import Store


def skip_padded_outputs(model: ir.Model, store: Store) -> None:
    pack_tokens(model, blanked=frozenset(model.graph.outputs))
