"""The `search` step: gives each layer a precision."""

from calibrant.config.gate import GateOptions
from calibrant.config.quantization import PrecisionSetting, SearchOptions
from calibrant.quant.calibrate.statistics import Statistics
from calibrant.quant.emit.step import quantized_graph
from calibrant.quant.spec.choice import Choice
from calibrant.quant.spec.fit import Fitted
from calibrant.quant.spec.plan import Plan
from calibrant.quant.spec.precision import STATIC, WEIGHTS, Precision, Precisions
from calibrant.records import Ref
from calibrant.search.costs import Costs, counted_costs
from calibrant.search.frontier import Predictor
from calibrant.search.ladder import UNREACHED, obstacle, top_precisions
from calibrant.search.sensitivity import Sensitivity, measure_sensitivity
from calibrant.search.strategy import closest_plan, fastest_plan
from calibrant.search.trials import Trials
from calibrant.store.graphs import put_graph
from calibrant.store.objects import Store
from calibrant.targets.table import Target


def choose_precisions(
    store: Store,
    *,
    graph: Ref,
    plan: Ref,
    statistics: Ref,
    fit: Ref,
    reference: Ref,
    sensitivity: Ref | None,
    costs: Ref | None,
    target: Target,
    precision: PrecisionSetting,
    gate: GateOptions,
    options: SearchOptions,
) -> Ref:
    """With an explicit precision there are no costs, and sensitivity is measured only if that precision fails."""
    planned, fitted, seen = Plan.get(store, plan), Fitted.get(store, fit), Statistics.get(store, statistics)
    wanted = STATIC if precision == "auto" else Precision(precision)
    top = top_precisions(planned, fitted, wanted)

    def emit(precisions: Precisions) -> Ref:
        return put_graph(store, quantized_graph(store, graph, planned, fitted, precisions, target))

    trials = Trials(store, emit, reference, target, gate, options.margin, sum(seen.multiplies.values()) / seen.rows)
    obstacles = {layer.name: why for layer in planned.layers if (why := obstacle(layer, fitted, wanted))}
    notes = []
    if unreached := [name for name, why in obstacles.items() if why == UNREACHED]:
        notes.append(f"The data never reached {len(unreached)} layers, such as {unreached[0]}: they compute in float.")
    if precision != "auto" and trials.accepts(top):
        made = trials.record(top, lambda _: None)
        return Choice(precisions=top, reasons=obstacles, sensitivity={}, trials=made, notes=tuple(notes)).put(store)

    sensitivity = sensitivity or measure_sensitivity(
        store, graph=graph, plan=plan, statistics=statistics, fit=fit, reference=reference, gate=gate
    )
    prices = Costs.get(store, costs) if costs else counted_costs(planned, seen)
    predictor = Predictor(planned, fitted, Sensitivity.get(store, sensitivity), prices, target, gate.min_int8_share)
    if precision == "auto":
        decision = fastest_plan(top, predictor, trials, options, race=target.speed_gated, timed=prices.timed)
    else:
        decision = closest_plan(top, predictor, trials)
    in_float = predictor.point(top_precisions(planned, fitted, WEIGHTS)).time
    return Choice(
        precisions=decision.precisions,
        reasons=obstacles | decision.reasons,
        sensitivity=predictor.of_layers(top),
        trials=trials.record(
            decision.precisions, lambda each: in_float / predictor.point(each).time if prices.timed else None
        ),
        notes=(*notes, *filter(None, [decision.note])),
        busy=trials.lost_while_busy,
    ).put(store)
