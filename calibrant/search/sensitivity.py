"""The `sensitivity` step: the noise that each variable and each weight adds to the model's outputs."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial

import numpy as np
from pydantic import Field
from threadpoolctl import threadpool_limits

from calibrant.config.gate import GateOptions, MetricOptions, OutputOptions
from calibrant.data.stored import StoredRows
from calibrant.evaluate.fidelity import measure_fidelity
from calibrant.evaluate.reference import Reference, reference_outputs
from calibrant.graph.partition import partition
from calibrant.progress import track
from calibrant.quant.calibrate.statistics import Statistics, variable_sizes
from calibrant.quant.spec.fit import Fitted, Rounded
from calibrant.quant.spec.plan import Layer, Plan
from calibrant.quant.spec.precision import BLOCKS8, DYNAMIC, STATIC, Precision
from calibrant.records import Ref
from calibrant.runtime.workers import in_parallel
from calibrant.search.switched_graph import SwitchedGraph
from calibrant.store.documents import Document
from calibrant.store.objects import Store

# Multiplications for the whole step, which settle how many rows each measurement gets.
BUDGET = 6e11
# A depthwise network is bound by memory: writing an element takes as long as this many multiplications.
ELEMENT_MULTIPLIES = 100
# With 4 bits, the error depends far more on which layers have them.
BUDGET_FOR_FOUR_BITS = 4 * BUDGET
FEWEST_ROWS, MOST_ROWS = 2, 16
# Like layers are measured together where each alone could have less than this share of a row.
GROUPED_BELOW, ROWS_FOR_A_GROUP = 0.5, 3
# Without an encoder, a prompt has positions enough.
STEPS_AFTER_AN_ENCODER = 10


class Sensitivity(Document):
    """Each figure is noise over the outputs' signal power, with nothing else rounded. They add up.

    For a generative model it is the KL divergence.
    """

    rows: int
    static: dict[int, float]
    dynamic: dict[int, float]
    blocks: dict[int, float] = Field(default_factory=dict)
    """By variable."""
    weights: dict[str, dict[Precision, float]]


@dataclass(frozen=True)
class _Source:
    """What is measured in one go. A variable that only layers read goes with their weights."""

    variables: list[int]
    weights: list[list[Layer]]


def measure_sensitivity(
    store: Store, *, graph: Ref, plan: Ref, statistics: Ref, fit: Ref, reference: Ref, outputs: OutputOptions
) -> Ref:
    planned, fitted, seen = Plan.get(store, plan), Fitted.get(store, fit), Statistics.get(store, statistics)
    generation = StoredRows.get(store, Reference.get(store, reference).rows).generation
    budget = BUDGET_FOR_FOUR_BITS if any(variant.bits == 4 for _, variant in fitted.weights) else BUDGET
    # A language model's first token outgrows static ranges, so their noise says little of any other precision's.
    twice = bool(generation and fitted.encodings and fitted.blocks)
    elements = sum(variable_sizes(store, planned, seen)) / seen.rows
    row_runs = budget / (max(seen.row_multiplies, ELEMENT_MULTIPLIES * elements) + 1) / (1 + twice)
    sources = _sources(planned, fitted)
    if generation or row_runs < GROUPED_BELOW * len(sources):
        sources = _grouped(planned, sources, seen, row_runs / ROWS_FOR_A_GROUP)
    rows = round(min(max(row_runs / len(sources), FEWEST_ROWS), FEWEST_ROWS * 2 if twice else MOST_ROWS))
    reference = _for_few_rows(store, reference, rows, outputs)
    switched = SwitchedGraph(store, graph, planned, fitted, generates=bool(generation))
    predicted = _Predicted(planned, fitted)

    def ratio(variables: list[int], tried: list[Rounded]) -> float:
        """Of the noise that is measured to that which the fit predicts. The fit's figures tell the causes apart."""
        fidelity = measure_fidelity(store, reference, switched.rounding(variables, tried), GateOptions(), limit=rows)
        expected = sum(predicted.of_input(index, STATIC) for index in variables) + sum(map(predicted.of_weight, tried))
        # The logits of a prompt come first, and then those of the steps.
        return (fidelity.deviations[bool(generation.encoder)].kl if generation else fidelity.noise) / expected

    def measure(source: _Source) -> tuple[float, float]:
        variants = [predicted.variants(users[0].weight) for users in source.weights]
        first = partial(ratio, source.variables, [each[0] for each in variants])
        if not (twice and variants and any(index in fitted.blocks for index in source.variables)):
            return (first(),) * 2
        other = ratio([], [each[-1] for each in variants])
        # Beside blocks, a language model's layer is never static.
        return first() if generation and generation.encoder else other, other

    static, dynamic, blocks, weights = {}, {}, {}, {}
    with threadpool_limits(1):
        results = list(track(in_parallel(measure, sources), "Measuring sensitivity", len(sources)))
    for source, (first, other) in zip(sources, results, strict=True):
        for users in source.weights:
            weights[users[0].weight] = {
                each.variant: other * predicted.of_weight(each) for each in predicted.variants(users[0].weight)
            }
        for index in source.variables:
            static[index] = first * predicted.of_input(index, STATIC)
            if index in fitted.dynamic:
                dynamic[index] = other * predicted.of_input(index, DYNAMIC)
            if index in fitted.blocks:
                blocks[index] = other * predicted.of_input(index, BLOCKS8)
    return Sensitivity(rows=rows, static=static, dynamic=dynamic, blocks=blocks, weights=weights).put(store)


def _sources(plan: Plan, fitted: Fitted) -> list[_Source]:
    chained = {index for op in plan.chain_ops for index in op.inputs}
    together, apart = defaultdict(list), []
    for users in plan.users().values():
        if len(users) == 1 and users[0].reads in fitted.encodings and users[0].reads not in chained:
            together[users[0].reads].append(users)
        else:
            apart.append(_Source([], [users]))
    return [*(_Source([index], together[index]) for index in fitted.encodings), *apart]


def _grouped(plan: Plan, sources: list[_Source], seen: Statistics, most: float) -> list[_Source]:
    """Joins dense layers that have the same place in their blocks, in as many stretches of depth as `most` allows."""
    units = _joined_by_variables(sources)
    readers = defaultdict(list)
    for layer in plan.layers:
        readers[layer.reads].append(layer)

    def place(layer: Layer) -> Hashable:
        if layer.kind != "dense" or layer.reads is None:
            return layer.name
        return layer.shape, seen.multiplies[layer.name], len(readers[layer.reads]), readers[layer.reads].index(layer)

    kinds = defaultdict(list)
    for number, unit in enumerate(units):
        kinds[tuple(place(users[0]) for users in unit.weights) or number].append(unit)
    stretches = max(int(most / len(kinds)), 1)
    return [
        _union([alike[at] for at in stretch])
        for alike in kinds.values()
        for stretch in np.array_split(range(len(alike)), min(stretches, len(alike)))
    ]


def _joined_by_variables(sources: list[_Source]) -> list[_Source]:
    """A weight that two branches share, with the variables that it multiplies in both."""
    holders = {index: number for number, source in enumerate(sources) for index in source.variables}
    ties = [
        (number, holders[layer.source])
        for number, source in enumerate(sources)
        for users in source.weights
        for layer in users
        if layer.kind == "dense" and layer.reads in holders
    ]
    return [_union([sources[number] for number in group]) for group in partition(range(len(sources)), ties)]


def _union(sources: list[_Source]) -> _Source:
    return _Source(
        [index for source in sources for index in source.variables],
        [users for source in sources for users in source.weights],
    )


class _Predicted:
    """The fit's estimates of noise, as shares of the variance of the layers' own outputs."""

    def __init__(self, plan: Plan, fitted: Fitted) -> None:
        self._fitted, self._noises = fitted, defaultdict[tuple[str | int | None, Precision], float](float)
        layers = {layer.name: layer for layer in plan.layers}
        for (name, variant), correction in fitted.corrections.items():
            self._noises[layers[name].weight, variant] += correction.weight_noise
            self._noises[layers[name].reads, variant] += correction.input_noise

    def variants(self, weight: str) -> list[Rounded]:
        return [self._fitted.weights[weight, each] for each in Precision if (weight, each) in self._fitted.weights]

    def of_weight(self, rounded: Rounded) -> float:
        """Of a table, the fit knows only that each bit halves the step."""
        return self._noises.get((rounded.weight, rounded.variant), 0) + 1e-12 * 4.0 ** (8 - rounded.variant.bits)

    def of_input(self, variable: int, precision: Precision) -> float:
        return self._noises.get((variable, precision), 0) + 1e-12


def _for_few_rows(store: Store, reference: Ref, rows: int, outputs: OutputOptions) -> Ref:
    """A reference is read in whole batches, and for a large model even one is too much."""
    whole = Reference.get(store, reference)
    stored = StoredRows.get(store, whole.rows)
    if generation := stored.generation:
        steps = min(generation.new_tokens, STEPS_AFTER_AN_ENCODER if generation.encoder else 1)
        stored = stored.model_copy(update={"generation": generation.model_copy(update={"new_tokens": steps})})
    elif rows >= whole.batch_size or any(each.head and not each.head.is_dense for each in whole.layouts):
        # A list of detections may be empty on any few rows.
        return reference
    few = reference_outputs(
        store,
        source=whole.source,
        rows=stored.put(store),
        outputs=outputs,
        metric=MetricOptions(name="none"),
        most_rows=rows,
    )
    return Reference.get(store, few).model_copy(update={"layouts": whole.layouts}).put(store)
