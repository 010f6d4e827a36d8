"""`skip-padded-outputs` for a sentence-transformers folder whose own modules never read a padded token."""

import onnx_ir as ir

from calibrant.modelio.pooling import is_pooled
from calibrant.passes.attention.skip_padded_outputs import skip_padded_outputs
from calibrant.store.objects import Store


def skip_unpooled_padding(model: ir.Model, store: Store) -> None:
    if is_pooled(store, model):
        skip_padded_outputs(model, store)
