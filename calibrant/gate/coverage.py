"""The `coverage` step: what became of each layer, checked against the runtime's own optimized graph."""

import math

from calibrant.gate.weight_share import count_weights, quantized_share
from calibrant.quant.calibrate.statistics import Statistics
from calibrant.quant.spec.choice import Choice
from calibrant.quant.spec.plan import Plan
from calibrant.quant.spec.precision import Precision
from calibrant.quant.spec.tags import tagged_names
from calibrant.records import Record, Ref
from calibrant.runtime.protocol import load_runtime
from calibrant.store.documents import Document
from calibrant.store.graphs import get_graph
from calibrant.store.objects import Store
from calibrant.targets.table import Target


class LayerResult(Record):
    name: str
    op: str
    origins: tuple[str, ...]
    precision: Precision
    reason: str
    """Why the layer is not at the best precision asked for. Empty if it is."""
    weights: int
    multiplies: float
    """For one row of the calibration data, on average."""
    sensitivity: float | None
    integer_kernel: bool


class Coverage(Document):
    layers: tuple[LayerResult, ...]
    int8_weight_share: float
    """Counted in the file, narrower weights included."""
    integer_multiply_share: float | None
    """None for a file that Calibrant did not plan."""
    notes: tuple[str, ...]


def measure_coverage(
    store: Store, *, source: Ref, emitted: Ref, plan: Ref, choice: Ref, statistics: Ref, target: Target
) -> Ref:
    planned, chosen, seen = Plan.get(store, plan), Choice.get(store, choice), Statistics.get(store, statistics)
    meant = [name for name, precision in chosen.precisions.items() if precision.is_integer]
    integer = _integer_layers(store, emitted, target) if meant else set()
    notes = [*chosen.notes, *filter(None, [target.note])]
    if missed := [name for name in meant if name not in integer]:
        notes.append(f"The runtime computes {len(missed)} quantized layers in float, such as {missed[0]}.")
    layers = [
        LayerResult(
            name=layer.name,
            op=layer.op,
            origins=layer.origins,
            precision=chosen.precisions[layer.name],
            reason=chosen.reasons.get(layer.name, ""),
            weights=math.prod(layer.shape),
            multiplies=seen.multiplies.get(layer.name, 0) / seen.rows,
            sensitivity=chosen.sensitivity.get(layer.name),
            integer_kernel=layer.name in integer,
        )
        for layer in planned.layers
    ]
    return Coverage(
        layers=tuple(layers),
        int8_weight_share=quantized_share(get_graph(store, source), get_graph(store, emitted)),
        integer_multiply_share=sum(seen.multiplies[name] for name in meant if name in integer)
        / (sum(seen.multiplies.values()) or 1),
        notes=tuple(notes),
    ).put(store)


def measure_file_coverage(store: Store, *, source: Ref, emitted: Ref, target: Target) -> Ref:
    """Of any quantizer's file. Nothing is known of its layers."""
    model, notes = get_graph(store, emitted), [*filter(None, [target.note])]
    if count_weights(model).rounded_on_load:
        notes.append("The candidate stores float weights that QuantizeLinear rounds: they count, but save no space.")
    if target.speed_gated and not load_runtime(target.runtime).integer_kernels(store, emitted):
        notes.append("The runtime computes none of the candidate's layers in integers.")
    share = quantized_share(get_graph(store, source), model)
    return Coverage(layers=(), int8_weight_share=share, integer_multiply_share=None, notes=tuple(notes)).put(store)


def _integer_layers(store: Store, emitted: Ref, target: Target) -> set[str]:
    layers_of = tagged_names(get_graph(store, emitted))
    kernels = load_runtime(target.runtime).integer_kernels(store, emitted)
    return {layer for kernel in kernels for name in kernel.names for layer in layers_of.get(name, ())}
