"""How the error grows from layer to layer. It explains a verdict, and decides nothing."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from calibrant.arrays import Array, Floats
from calibrant.data.batch import Batch
from calibrant.data.dataset import Dataset
from calibrant.evaluate import row_sums as d
from calibrant.evaluate.accumulator import decibels, noise_ratio
from calibrant.graph.scopes import is_op, values_by_name
from calibrant.quant.calibrate.probe import Probe
from calibrant.quant.plan.layers import name_of
from calibrant.quant.spec.encoding import Encoding, get_encodings
from calibrant.quant.spec.fit import Fit
from calibrant.quant.spec.plan import Layer, Plan
from calibrant.quant.spec.tags import rescaled_output
from calibrant.records import Ref
from calibrant.store.documents import Document
from calibrant.store.graphs import get_graph
from calibrant.store.objects import Store

# Every layer's output is held at once, twice over.
ROWS = 2


class Depth(Document):
    rows: int
    sqnr_db: dict[str, float]
    """At each layer's output, with the error of all layers before it. A layer that did not run is left out."""


@dataclass(frozen=True)
class Twin:
    """The value of the INT8 graph that stands for a layer's output, once it is multiplied and shifted by channel."""

    value: str
    factors: Floats | float = 1
    shifts: Floats | float = 0
    is_floored: bool = False
    """Whether values below `shifts` are cut off on purpose, as a later Relu hides them."""

    def comparable(self, expected: Array) -> Array:
        return (
            np.moveaxis(np.maximum(np.moveaxis(expected, 1, -1), self.shifts), -1, 1) if self.is_floored else expected
        )

    def restore(self, values: Array, layer: Layer) -> Array:
        axis = 1 if layer.kind == "conv" else -1
        values = np.moveaxis(values, axis, -1)
        # An integer Conv may have idle channels after its own.
        values = values[..., : layer.shape[0]] if layer.kind == "conv" else values
        restored: Array = np.moveaxis(values * self.factors + self.shifts, -1, axis)
        return restored.clip(layer.clamp.low, layer.clamp.high) if layer.clamp else restored


def measure_depth(store: Store, *, graph: Ref, emitted: Ref, plan: Ref, fit: Ref, rows: Ref) -> Ref:
    """Compares the float graph with the INT8 one at each layer's output, on a few rows."""
    dataset = Dataset(store, rows)
    batch, encodings = dataset.typical_batch(ROWS), get_encodings(store, Fit.get(store, fit).scales)
    twins = dict(_twins(get_graph(store, emitted), Plan.get(store, plan), encodings))
    figures = {}
    if twins:
        source = dataset.source
        expected = Probe(store, graph, values=[layer.output for layer in twins], source=source).run(batch.feeds)
        feeds = source.follow(batch.feeds, expected.outputs)
        actual = Probe(store, emitted, values=[twin.value for twin in twins.values()], source=source).run(feeds)
        for layer, twin in twins.items():
            restored = (twin.restore(values, layer) for values in actual.values[twin.value])
            if (noise := _noise(map(twin.comparable, expected.values[layer.output]), restored, batch)) is not None:
                figures[layer.name] = round(decibels(noise), 2)
    return Depth(rows=len(batch), sqnr_db=figures).put(store)


def _twins(model: ir.Model, plan: Plan, encodings: dict[int, Encoding]) -> Iterator[tuple[Layer, Twin]]:
    kept = values_by_name(model)
    integers = {node.name: name_of(node.outputs[0]) for node in model.graph if is_op(node, "QLinearConv")}
    for layer in plan.layers:
        if layer.output in kept:
            yield layer, Twin(layer.output)
        elif (rescaled := rescaled_output(model, layer.name)) and rescaled[0] in kept:
            yield layer, Twin(*rescaled)
        elif layer.node in integers and layer.writes is not None:
            # Inside an integer chain there is no float result, only the kernel's integers.
            encoding, is_floored = encodings[layer.writes], plan.variables[layer.writes].added_to is not None
            yield layer, Twin(integers[layer.node], encoding.channel_scales, encoding.limits[0], is_floored)


def _noise(expected: Iterable[Array], actual: Iterable[Array], batch: Batch) -> float | None:
    """Each side has an array for each time that the layer ran."""
    sums = np.zeros(d.COLUMNS)
    with np.errstate(all="ignore"):
        for want, got in zip(expected, actual, strict=False):
            if want.shape == got.shape:
                sums += d.value_sums(_without_padding(want, batch), _without_padding(got, batch), None, 1)[0]
    return noise_ratio(sums[d.NOISE], sums[d.SIGNAL]) if sums[d.COUNT] else None


def _without_padding(values: Array, batch: Batch) -> Array:
    return values[batch.mask] if batch.mask is not None and values.shape[:-1] == batch.mask.shape else values
