"""Runs one pass from a stored graph to a stored graph."""

import hashlib
import inspect
import pkgutil
from pathlib import Path

from calibrant.errors import CalibrantError
from calibrant.graph.names import make_names_unique
from calibrant.graph.shapes.inference import doubting_outputs
from calibrant.graph.signature import signature_of
from calibrant.graph.wiring_check import StructureError, check_structure
from calibrant.passes.contract import Rewrite
from calibrant.passes.registry import BUILT_IN, find_pass
from calibrant.records import Ref
from calibrant.store.graphs import get_graph, put_graph
from calibrant.store.objects import Store


def run_pass(store: Store, *, graph: Ref, name: str) -> Ref:
    """The graph after the named pass. A pass with nothing to do gives the same reference."""
    rewrite = _rewrite_of(name)
    model = get_graph(store, graph)
    before = signature_of(model)
    try:
        with doubting_outputs(model):
            rewrite(model, store)
        if name not in BUILT_IN:
            make_names_unique(model)
        check_structure(model)
        if signature_of(model) != before:
            raise StructureError("the model's inputs or outputs changed")
    except CalibrantError, OSError, MemoryError:
        raise
    except Exception as error:
        raise CalibrantError(
            f"The pass {name!r} failed on the graph {graph}: {error}. To go on without it, add it to passes.skip."
        ) from error
    return put_graph(store, model)


def pass_version(name: str) -> str:
    """For a step's key: what tells versions of a user's pass apart. Calibrant's own code is in every key."""
    if name in BUILT_IN:
        return ""
    source = inspect.getsourcefile(inspect.getmodule(_rewrite_of(name)) or inspect)
    return find_pass(name).version + (hashlib.sha256(Path(source).read_bytes()).hexdigest() if source else "")


def _rewrite_of(name: str) -> Rewrite:
    rewrite = find_pass(name).rewrite
    return pkgutil.resolve_name(rewrite) if isinstance(rewrite, str) else rewrite
