"""Whether a sentence-transformers folder shows that its model's outputs are never read at padded tokens."""

import json

import onnx_ir as ir

from calibrant.modelio.stored_folder import StoredFolder
from calibrant.store.objects import Store

MODULES, LIBRARY = "modules.json", "sentence_transformers"
# Each mode of this Pooling goes by the attention mask, or takes the first token.
POOLED = [(LIBRARY, "Transformer"), (LIBRARY, "Pooling")]
# Another's module could read any token.
AFTER_POOLING = {(LIBRARY, name) for name in ("Dense", "Normalize", "LayerNorm", "Dropout")}


def is_pooled(store: Store, model: ir.Model) -> bool:
    folder = StoredFolder.of(model)
    if folder is None or MODULES not in folder.companions:
        return False
    listing = store.path(folder.companions[MODULES]).read_bytes()
    try:
        paths = [module["type"].split(".") for module in json.loads(listing)]
    except ValueError, TypeError, KeyError, AttributeError, RecursionError:
        return False
    classes = [(path[0], path[-1]) for path in paths]
    return classes[:2] == POOLED and AFTER_POOLING.issuperset(classes[2:])
