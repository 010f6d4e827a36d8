"""`skip-padded-outputs` for a sentence-transformers folder whose own modules never read a padded token."""

import json

import onnx_ir as ir

from calibrant.modelio.stored_folder import StoredFolder
from calibrant.passes.attention.skip_padded_outputs import skip_padded_outputs
from calibrant.store.objects import Store

MODULES = "modules.json"
# Each mode of this Pooling goes by the attention mask, or takes the first token.
POOLED = [("sentence_transformers", "Transformer"), ("sentence_transformers", "Pooling")]


def skip_unpooled_padding(model: ir.Model, store: Store) -> None:
    folder = StoredFolder.of(model)
    if (
        folder is not None
        and MODULES in folder.companions
        and _pools(store.path(folder.companions[MODULES]).read_bytes())
    ):
        skip_padded_outputs(model, store)


def _pools(listing: bytes) -> bool:
    """Whether the library's own Pooling comes next, and no module of another's, which could read any token."""
    try:
        classes = [(path[0], path[-1]) for path in (module["type"].split(".") for module in json.loads(listing))]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return False
    later = {("sentence_transformers", name) for name in ("Dense", "Normalize", "LayerNorm", "Dropout")}
    return classes[:2] == POOLED and later.issuperset(classes[2:])
