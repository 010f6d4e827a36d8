"""How the error grows from layer to layer. It explains a verdict, and decides nothing."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calibrant.calibrate.probe import Probe
from calibrant.data.batch import Batch
from calibrant.data.dataset import Dataset
from calibrant.graph.scopes import is_op, values_by_name
from calibrant.quantization.encoding import Encoding, get_encodings
from calibrant.quantization.fit import Fit
from calibrant.quantization.layers import name_of
from calibrant.quantization.plan import Clamp, Plan
from calibrant.store.documents import Document
from calibrant.store.graphs import get_graph
from calibrant.store.store import Ref, Store
from calibrant.validate import differences as d
from calibrant.validate.tally import decibels, noise_ratio

# Every layer's output is held at once, twice over.
ROWS = 2


class Depth(Document):
    rows: int
    sqnr_db: dict[str, float]
    """At each layer's output, with the error of all layers before it.

    Left out are layers that did not run, and those whose output was rescaled for the sake of the next layer.
    """


def measure_depth(store: Store, *, graph: Ref, emitted: Ref, plan: Ref, fit: Ref, rows: Ref) -> Ref:
    """Compares the float graph with the INT8 one at each layer's output, on a few rows."""
    batch, planned, model = Dataset(store, rows).typical_batch(ROWS), Plan.get(store, plan), get_graph(store, emitted)
    kept = values_by_name(model)
    # Inside an integer chain there is no float result, only the kernel's integers.
    integers = {node.name: name_of(node.outputs[0]) for node in model.graph if is_op(node, "QLinearConv")}
    twins = {layer: layer.output if layer.output in kept else integers.get(layer.node) for layer in planned.layers}
    found = {layer: twin for layer, twin in twins.items() if twin}
    if not found:
        return Depth(rows=0, sqnr_db={}).put(store)
    expected = Probe(store, graph, values=[layer.output for layer in found], shapes=()).run(batch.feeds)[0]
    actual = Probe(store, emitted, values=found.values(), shapes=()).run(batch.feeds)[0]
    encodings, figures = get_encodings(store, Fit.get(store, fit).scales), {}
    for layer, twin in found.items():
        results = actual[twin]
        if twin != layer.output and layer.writes is not None:
            results = [_decode(result, encodings[layer.writes], layer.clamp) for result in results]
        if (noise := _noise(expected[layer.output], results, batch)) is not None:
            figures[layer.name] = round(decibels(noise), 2)
    return Depth(rows=len(batch), sqnr_db=figures).put(store)


def _decode(integers: NDArray[Any], encoding: Encoding, clamp: Clamp | None) -> NDArray[Any]:
    levels = np.moveaxis(integers, 1, -1).astype(np.float32) - encoding.zero_point
    values = np.moveaxis(levels * encoding.steps + encoding.shifts, -1, 1)
    return values.clip(clamp.low, clamp.high) if clamp else values


def _noise(expected: Sequence[NDArray[Any]], actual: Sequence[NDArray[Any]], batch: Batch) -> float | None:
    """Each side has an array for each time that the layer ran."""
    sums = np.zeros(d.COLUMNS)
    with np.errstate(all="ignore"):
        for want, got in zip(expected, actual, strict=False):
            if want.shape == got.shape:
                sums += d.value_sums(_without_padding(want, batch), _without_padding(got, batch), None, 1)[0]
    return noise_ratio(sums[d.NOISE], sums[d.SIGNAL]) if sums[d.COUNT] else None


def _without_padding(values: NDArray[Any], batch: Batch) -> NDArray[Any]:
    return values[batch.mask] if batch.mask is not None and values.shape[:-1] == batch.mask.shape else values
