"""How the error grows from layer to layer. It is for the report, and decides nothing."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calibrant.calibrate.probe import Probe
from calibrant.data.batch import Batch
from calibrant.data.dataset import Dataset
from calibrant.graph.scopes import values_by_name
from calibrant.quantization.plan import Plan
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
    """At each layer's output, with the error of all layers before it. A layer that did not run is left out."""


def measure_depth(store: Store, *, graph: Ref, emitted: Ref, plan: Ref, rows: Ref) -> Ref:
    """Compares the float graph with the INT8 one at each layer's output, on a few rows."""
    batch, kept = Dataset(store, rows).typical_batch(ROWS), values_by_name(get_graph(store, emitted))
    outputs = {layer.name: layer.output for layer in Plan.get(store, plan).layers if layer.output in kept}
    if not outputs:
        return Depth(rows=0, sqnr_db={}).put(store)
    expected, actual = (
        Probe(store, ref, values=outputs.values(), shapes=()).run(batch.feeds)[0] for ref in (graph, emitted)
    )
    noises = {layer: _noise(expected[name], actual[name], batch) for layer, name in outputs.items()}
    figures = {layer: round(decibels(noise), 2) for layer, noise in noises.items() if noise is not None}
    return Depth(rows=len(batch), sqnr_db=figures).put(store)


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
