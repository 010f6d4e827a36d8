"""The `search` step: gives each layer a precision."""

from bisect import bisect_left

from calibrant.calibrate.statistics import Statistics
from calibrant.config.gate import GateOptions
from calibrant.config.quantization import Precision, SearchOptions
from calibrant.quantization.emission import quantized_graph
from calibrant.quantization.fit import Fitted
from calibrant.quantization.plan import INTEGER_RUNGS, Plan, Rung
from calibrant.search.choice import Choice
from calibrant.search.costs import Costs, counted_costs
from calibrant.search.frontier import Point, Predictor, Rungs, undominated
from calibrant.search.ladder import UNREACHED, obstacle, top_rungs
from calibrant.search.sensitivity import Sensitivity, measure_sensitivity
from calibrant.search.trials import Trials
from calibrant.store.graphs import put_graph
from calibrant.store.store import Ref, Store
from calibrant.targets.table import Target

NO_FASTER = "integer compute does not make the model faster here"
CHEAP_ACCURACY = "the outputs are sensitive to it, and a higher precision costs little"
FOR_THE_GATE = "the outputs are sensitive to it, and the gate demands a higher precision"
# Below these, a profile is too rough to tell that integers win, and the two plans are raced.
TRUSTED_SPEEDUP, TRUSTED_SECONDS = 1.4, 0.01
# Spare time is spent only while each 1% of it takes away this many percent of the noise.
NOISE_FOR_TIME = 2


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
    precision: Precision,
    gate: GateOptions,
    options: SearchOptions,
) -> Ref:
    """With an explicit precision there are no costs, and sensitivity is measured only if that precision fails."""
    planned, fitted, seen = Plan.get(store, plan), Fitted.get(store, fit), Statistics.get(store, statistics)
    wanted: Rung = "static" if precision == "auto" else precision
    top = top_rungs(planned, fitted, wanted)

    def emit(rungs: Rungs) -> Ref:
        return put_graph(store, quantized_graph(store, graph, planned, fitted, rungs, target))

    trials = Trials(store, emit, reference, target, gate, options.margin, sum(seen.multiplies.values()) / seen.rows)
    obstacles = {layer.name: why for layer in planned.layers if (why := obstacle(layer, fitted, wanted))}
    notes = []
    if unreached := [name for name, why in obstacles.items() if why == UNREACHED]:
        notes.append(f"The data never reached {len(unreached)} layers, such as {unreached[0]}: they compute in float.")
    if precision != "auto" and trials.accepts(top):
        made = trials.record(top, lambda _: None)
        return Choice(rungs=top, reasons=obstacles, sensitivity={}, trials=made, notes=tuple(notes)).put(store)

    sensitivity = sensitivity or measure_sensitivity(
        store, graph=graph, plan=plan, statistics=statistics, fit=fit, reference=reference, gate=gate
    )
    prices = Costs.get(store, costs) if costs else counted_costs(planned, seen)
    predictor = Predictor(planned, fitted, Sensitivity.get(store, sensitivity), prices, target)
    search = _Search(planned, predictor, trials, gate.min_int8_share)
    if precision == "auto":
        rungs, reasons = search.fastest(top, options, race=target.speed_gated, timed=prices.timed)
        if "static" in top.values() and not set(rungs.values()) & set(INTEGER_RUNGS):
            cause = "is no faster on this machine" if NO_FASTER in reasons.values() else "was not accurate enough"
            notes.append(f"Integer compute {cause}: weights are INT8, and the model computes in float.")
    else:
        rungs, reasons = search.closest(top)
    in_float = predictor.point(top_rungs(planned, fitted, "weights")).time
    return Choice(
        rungs=rungs,
        reasons=obstacles | reasons,
        sensitivity=predictor.of_layers(top),
        trials=trials.record(rungs, lambda each: in_float / predictor.point(each).time if prices.timed else None),
        notes=tuple(notes),
    ).put(store)


class _Search:
    """Each method gives the rungs, and a reason for each layer that it took down."""

    def __init__(self, plan: Plan, predictor: Predictor, trials: Trials, least_int8: float) -> None:
        self._plan, self._predictor, self._trials, self._least_int8 = plan, predictor, trials, least_int8

    def closest(self, top: Rungs) -> tuple[Rungs, dict[str, str]]:
        """As few layers in float as the gate allows."""
        points = [each for each in self._predictor.leaving_integers(top, "float") if self._room(each) >= 0]
        points = points or [self._predictor.point(top)]
        points += self._predictor.leaving_int8(points[-1], self._room(points[-1]))
        points.sort(key=lambda point: -point.noise)
        rungs = points[self._first_accepted(points)].rungs
        return rungs, _changes(top, rungs, FOR_THE_GATE)

    def fastest(self, top: Rungs, options: SearchOptions, *, race: bool, timed: bool) -> tuple[Rungs, dict[str, str]]:
        path = undominated(list(self._predictor.leaving_integers(top, "weights")))
        points = [self._with_spare_floats(point, options.float_share) for point in path]
        in_float = len(points) - 1
        points += self._predictor.leaving_int8(points[-1], self._room(points[-1]))
        start = chosen = _within_slack(points[: in_float + 1], 0, options.speed_slack)
        if not self._trials.accepts(points[start].rungs):
            chosen += self._first_accepted(points[start:])
            calmer = _within_slack(points[: max(in_float, chosen) + 1], chosen, options.speed_slack)
            chosen = calmer if self._trials.accepts(points[calmer].rungs) else chosen
        reasons = _changes(top, points[chosen].rungs, FOR_THE_GATE) | _changes(top, points[start].rungs, CHEAP_ACCURACY)
        reasons |= _changes(top, path[0].rungs, NO_FASTER)
        fast, slow = points[chosen], points[in_float]
        trusted = timed and slow.time > max(TRUSTED_SECONDS, TRUSTED_SPEEDUP * fast.time)
        if chosen < in_float and race and not trusted and not self._trials.outruns(fast.rungs, slow.rungs):
            chosen = in_float + self._first_accepted(points[in_float:])
            reasons = _changes(top, points[chosen].rungs, FOR_THE_GATE) | _changes(top, path[-1].rungs, NO_FASTER)
        spare = points[min(chosen, in_float)].rungs
        for name, rung in points[chosen].rungs.items():
            if rung == "float" and top[name] != "float":
                reasons[name] = CHEAP_ACCURACY if spare[name] == "float" and chosen == start else FOR_THE_GATE
        rungs = points[chosen].rungs
        return rungs, {name: why for name, why in reasons.items() if rungs[name] != top[name]}

    def _with_spare_floats(self, point: Point, share: float) -> Point:
        return [point, *self._predictor.leaving_int8(point, min(share, self._room(point)), spare=True)][-1]

    def _room(self, point: Point) -> float:
        """The share of weights that may still become float."""
        return self._plan.int8_share(point.rungs) - self._least_int8

    def _first_accepted(self, points: list[Point]) -> int:
        """If none is, the last and most accurate."""
        first = 0
        if not self._trials.accepts(points[0].rungs):
            first = bisect_left(
                points, True, 1, max(len(points) - 1, 1), key=lambda point: self._trials.accepts(point.rungs)
            )
        first = min(first, len(points) - 1)
        self._trials.accepts(points[first].rungs)
        return first


def _within_slack(points: list[Point], first: int, slack: float) -> int:
    near = (index for index in range(first, len(points)) if points[index].time <= points[first].time * (1 + slack))
    return min(near, key=lambda index: points[index].noise * points[index].time ** NOISE_FOR_TIME)


def _changes(before: Rungs, after: Rungs, reason: str) -> dict[str, str]:
    return {name: reason for name in before if after[name] != before[name]}
