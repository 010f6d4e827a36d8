"""The `search` step: gives each layer a precision."""

from calibrant.config.gate import GateOptions
from calibrant.config.quantization import PrecisionSetting, SearchOptions
from calibrant.data.stored import StoredRows
from calibrant.evaluate.reference import Reference
from calibrant.modelio.export import model_bytes
from calibrant.quant.calibrate.statistics import Statistics
from calibrant.quant.emit.step import quantized_graph
from calibrant.quant.spec.choice import Choice
from calibrant.quant.spec.fit import Fitted
from calibrant.quant.spec.plan import Plan
from calibrant.quant.spec.precision import BLOCKS8, STATIC, WEIGHTS, Precision, Precisions
from calibrant.records import Ref
from calibrant.search.costs import Costs, counted_costs
from calibrant.search.eligibility import UNREACHED, fastest_precisions, obstacle, top_precisions
from calibrant.search.frontier import Predictor
from calibrant.search.generating import best_bargain
from calibrant.search.sensitivity import Sensitivity, measure_sensitivity
from calibrant.search.size_limit import SizeLimit
from calibrant.search.sizing import fitting_plan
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
    size_limit: Ref | None = None,
) -> Ref:
    """With an explicit precision there are no costs, and sensitivity is measured only if that precision fails."""
    planned, fitted, seen = Plan.get(store, plan), Fitted.get(store, fit), Statistics.get(store, statistics)
    wanted = BLOCKS8 if size_limit else STATIC if precision == "auto" else Precision(precision)
    top = (
        fastest_precisions(planned, fitted)
        if precision == "auto" and not size_limit
        else top_precisions(planned, fitted, wanted)
    )

    def emit(precisions: Precisions) -> Ref:
        return put_graph(store, quantized_graph(store, graph, planned, fitted, precisions, target))

    trials = Trials(store, emit, reference, target, gate, options.margin, seen.row_multiplies)
    obstacles = {layer.name: why for layer in planned.layers if (why := obstacle(layer, fitted, wanted))}
    notes = []
    if unreached := [name for name, why in obstacles.items() if why == UNREACHED]:
        notes.append(f"The data never reached {len(unreached)} layers, such as {unreached[0]}: none is calibrated.")
    if precision != "auto" and trials.accepts(top):
        made = trials.record(top, lambda _: None)
        return Choice(precisions=top, reasons=obstacles, sensitivity={}, trials=made, notes=tuple(notes)).put(store)

    sensitivity = sensitivity or measure_sensitivity(
        store, graph=graph, plan=plan, statistics=statistics, fit=fit, reference=reference, outputs=gate.outputs
    )
    prices, felt = (
        Costs.get(store, costs) if costs else counted_costs(planned, seen),
        Sensitivity.get(store, sensitivity),
    )
    predictor = Predictor(planned, fitted, felt, prices, target, gate.min_int8_share)
    if size_limit:
        limit = SizeLimit.get(store, size_limit)
        decision = fitting_plan(store, planned, fitted, felt, limit, lambda each: model_bytes(store, emit(each)))
        top = decision.precisions
        trials.accepts(top)
    elif precision != "auto":
        decision = closest_plan(top, predictor, trials)
    elif generation := StoredRows.get(store, Reference.get(store, reference).rows).generation:
        decision = best_bargain(top, predictor, trials, options.error_price, open_ended=not generation.encoder)
    else:
        decision = fastest_plan(top, predictor, trials, options, race=target.speed_gated, timed=prices.timed)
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
