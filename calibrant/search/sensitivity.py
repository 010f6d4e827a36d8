"""The `sensitivity` step: the noise that each variable and each weight adds to the model's outputs."""

from collections import defaultdict
from dataclasses import dataclass

from threadpoolctl import threadpool_limits

from calibrant.config.gate import GateOptions, MetricOptions
from calibrant.evaluate.fidelity import measure_fidelity
from calibrant.evaluate.reference import Reference, reference_outputs
from calibrant.progress import track
from calibrant.quant.calibrate.statistics import Statistics
from calibrant.quant.spec.fit import Fitted, Rounded
from calibrant.quant.spec.plan import Layer, Plan
from calibrant.quant.spec.precision import DYNAMIC, STATIC, Precision
from calibrant.records import Ref
from calibrant.runtime.workers import in_parallel
from calibrant.search.switched_graph import SwitchedGraph
from calibrant.store.documents import Document
from calibrant.store.objects import Store

# Multiplications for the whole step, which settle how many rows each measurement gets.
BUDGET = 6e11
FEWEST_ROWS, MOST_ROWS = 2, 16


class Sensitivity(Document):
    """Each figure is noise over the outputs' signal power, with nothing else rounded. They add up."""

    rows: int
    static: dict[int, float]
    dynamic: dict[int, float]
    """By variable."""
    weights: dict[str, dict[Precision, float]]


@dataclass(frozen=True)
class _Source:
    """What is measured in one go. A variable that only layers read goes with their weights."""

    variable: int | None
    weights: list[list[Layer]]


def measure_sensitivity(
    store: Store, *, graph: Ref, plan: Ref, statistics: Ref, fit: Ref, reference: Ref, gate: GateOptions
) -> Ref:
    planned, fitted, seen = Plan.get(store, plan), Fitted.get(store, fit), Statistics.get(store, statistics)
    sources = _sources(planned, fitted)
    affordable = BUDGET * seen.rows / (sum(seen.multiplies.values()) * len(sources) + 1)
    rows = round(min(max(affordable, FEWEST_ROWS), MOST_ROWS))
    reference = _for_few_rows(store, reference, rows, gate)
    switched = SwitchedGraph(store, graph, planned, fitted)

    def measure(source: _Source) -> tuple[list[Rounded], float]:
        tried = [_first_variant(fitted, users[0].weight) for users in source.weights]
        run = switched.rounding([] if source.variable is None else [source.variable], tried)
        return tried, measure_fidelity(store, reference, run, gate, limit=rows).noise

    static, dynamic, weights = {}, {}, {}
    with threadpool_limits(1):
        results = list(track(in_parallel(measure, sources), "Measuring sensitivity", len(sources)))
    for source, (tried, measured) in zip(sources, results, strict=True):
        # The fit's own estimates tell the causes apart.
        predicted = [_predicted(fitted, users) for users in source.weights]
        of_input = _predicted_input(fitted, source, STATIC)
        ratio = measured / (of_input + sum(each[used.variant] for each, used in zip(predicted, tried, strict=True)))
        for used, each in zip(tried, predicted, strict=True):
            weights[used.weight] = {variant: ratio * share for variant, share in each.items()}
        if source.variable is not None:
            static[source.variable] = ratio * of_input
        if source.variable in fitted.dynamic:
            dynamic[source.variable] = ratio * _predicted_input(fitted, source, DYNAMIC)
    return Sensitivity(rows=rows, static=static, dynamic=dynamic, weights=weights).put(store)


def _sources(plan: Plan, fitted: Fitted) -> list[_Source]:
    chained = {index for op in plan.chain_ops for index in op.inputs}
    together, apart = defaultdict(list), []
    for users in plan.users().values():
        if len(users) == 1 and users[0].reads in fitted.encodings and users[0].reads not in chained:
            together[users[0].reads].append(users)
        else:
            apart.append(_Source(None, [users]))
    return [*(_Source(index, together[index]) for index in fitted.encodings), *apart]


def _first_variant(fitted: Fitted, weight: str) -> Rounded:
    return next(fitted.weights[weight, variant] for variant in Precision if (weight, variant) in fitted.weights)


def _predicted(fitted: Fitted, users: list[Layer]) -> dict[Precision, float]:
    return {
        variant: sum(each.weight_noise for layer in users if (each := fitted.corrections.get((layer.name, variant))))
        + 1e-12
        for variant in Precision
        if (users[0].weight, variant) in fitted.weights
    }


def _predicted_input(fitted: Fitted, source: _Source, precision: Precision) -> float:
    if source.variable is None:
        return 0
    corrections = (fitted.corrections.get((users[0].name, precision)) for users in source.weights)
    return sum(correction.input_noise for correction in corrections if correction) + 1e-12


def _for_few_rows(store: Store, reference: Ref, rows: int, gate: GateOptions) -> Ref:
    """A reference is read in whole batches, and for a large model even one is too much."""
    whole = Reference.get(store, reference)
    if rows >= whole.batch_size:
        return reference
    few = reference_outputs(
        store,
        source=whole.source,
        rows=whole.rows,
        outputs=gate.outputs,
        metric=MetricOptions(name="none"),
        most_rows=rows,
    )
    return Reference.get(store, few).model_copy(update={"layouts": whole.layouts}).put(store)
