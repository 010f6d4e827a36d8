"""Runs one pass from a stored graph to a stored graph, and finds the pass that changed a model's outputs."""

import hashlib
import inspect
import pkgutil
from bisect import bisect_left
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calibrant.errors import CalibrantError
from calibrant.graph.evaluation import open_plainly
from calibrant.graph.names import make_names_unique
from calibrant.graph.signature import signature_of
from calibrant.graph.structure import StructureError, check_structure
from calibrant.passes.contract import Rewrite
from calibrant.passes.registry import BUILT_IN, find_pass
from calibrant.store.graphs import get_graph, put_graph
from calibrant.store.store import Ref, Store

# Reordered FP32 arithmetic stays above 80 dB. The FP16 source of a widened model has rounding noise of its own.
MOST_NOISE = 1e-5
MOST_NOISE_OF_FP16 = 1e-3
MOST_DISAGREEMENT = 0.01


def run_pass(store: Store, *, graph: Ref, name: str) -> Ref:
    """The graph after the named pass. A pass with nothing to do gives the same reference."""
    rewrite = _rewrite_of(name)
    model = get_graph(store, graph)
    before = signature_of(model)
    try:
        rewrite(model, store)
        if name not in BUILT_IN:
            make_names_unique(model)
        check_structure(model)
        after = signature_of(model)
        if after.inputs != before.inputs or after.outputs != before.outputs:
            raise StructureError("the model's inputs or outputs changed")
    except (CalibrantError, OSError, MemoryError):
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


def guilty_pass(
    store: Store, source: Ref, steps: Sequence[tuple[str, Ref]], feeds: dict[str, NDArray[Any]]
) -> str | None:
    """None if the last graph computes what the source does. Otherwise the first pass whose graph does not."""
    if not steps or steps[-1][1] == source:
        return None
    expected = _outputs(store, source, feeds)
    graphs = [source, *(graph for _, graph in steps)]
    widened = any(name == "widen-fp16" and graph != graphs[index] for index, (name, graph) in enumerate(steps))
    most_noise = MOST_NOISE_OF_FP16 if widened else MOST_NOISE

    def differs(step: tuple[str, Ref]) -> bool:
        try:
            actual = _outputs(store, step[1], feeds)
        except Exception:  # ONNX Runtime's errors share no base class.
            return True
        return not _agree(expected, actual, most_noise)

    if not differs(steps[-1]):
        return None
    return steps[bisect_left(steps, True, hi=len(steps) - 1, key=differs)][0]


def _rewrite_of(name: str) -> Rewrite:
    rewrite = find_pass(name).rewrite
    return pkgutil.resolve_name(rewrite) if isinstance(rewrite, str) else rewrite


def _outputs(store: Store, graph: Ref, feeds: dict[str, NDArray[Any]]) -> Any:
    return open_plainly(store.path(graph)).run(None, feeds)


def _agree(expected: Any, actual: Any, most_noise: float) -> bool:
    if isinstance(expected, dict):
        return _agree(np.array(list(expected.values())), np.array(list(actual.values())), most_noise)
    if isinstance(expected, list):
        pairs = zip(expected, actual, strict=False)
        return len(expected) == len(actual) and all(_agree(*pair, most_noise) for pair in pairs)
    expected, actual = np.asarray(expected), np.asarray(actual)
    if expected.shape != actual.shape or expected.dtype != actual.dtype:
        return False
    if expected.dtype.kind != "f":
        return bool(np.count_nonzero(expected != actual) <= MOST_DISAGREEMENT * expected.size)
    finite = np.isfinite(expected)
    if not np.array_equal(expected[~finite], actual[~finite], equal_nan=True):
        return False
    if not finite.all():
        expected, actual = expected[finite], actual[finite]
    return _energy(expected - actual) <= most_noise * _energy(expected) + 1e-12 * expected.size


def _energy(array: NDArray[Any]) -> float:
    """Summed in FP64 without a copy in FP64: a decoder's logits are large."""
    return float(np.einsum("i,i", array.ravel(), array.ravel(), dtype=np.float64))
