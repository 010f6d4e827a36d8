"""Chooses precisions for a generative model, by a price on error.

Its errors build up over a text, and block-wise weights keep them far below the gate's limit at nearly the same speed.
So the fastest plan that passes is a bad bargain here.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import compress
from operator import attrgetter

from calibrant.quant.spec.precision import BLOCKS8, WEIGHTS, Precision, Precisions
from calibrant.search.frontier import Point, Predictor
from calibrant.search.strategy import FOR_THE_GATE, NO_FASTER, NO_FASTER_NOTE, Selection, first_accepted
from calibrant.search.trials import Trials

WORTH_ITS_TIME = "errors build up as the model generates, and this one is not worth the time that it would save"
# Each plan has twice the price of the one before. The lowest is for speed alone, and the highest for accuracy.
DOUBLINGS = range(-8, 16)
# A trial with this many times the predicted error has the plan at as many times the price tried too.
SURPRISE = 2
# After a race, the next plan is one that is predicted to win by this much.
RACES, HEADROOM = 4, 1.04
# A plan stays within a limit that is its own time, however that is summed.
ROUNDING = 1.001
SLOW_BLOCKS = (
    "Block-wise layers read a prompt too slowly for the gate on this CPU, so fewer are used. "
    "If generating matters more, --set gate.min_speedup=0 gives less error and faster tokens."
)


def best_bargain(top: Precisions, predictor: Predictor, trials: Trials, price: float, *, open_ended: bool) -> Selection:
    """`price` is the share of the time that an error as large as the gate's limit is worth.

    An `open_ended` model will read longer texts than it was calibrated on, whose values outgrow any static range.
    """
    start, max_kl = predictor.point(top), max(trials.max_kl, 1e-9)
    units = [unit[1:] if open_ended and _needs_no_ranges(unit) else unit for unit in predictor.alternatives(top)]
    everything = [[predictor.point(top | each) for each in unit] for unit in units]
    # Float compute holds a weight in FP32 in memory, so where there are blocks only the gate can ask for it.
    small = [
        points[:-1] if any(BLOCKS8 in each.values() for each in unit) else points
        for unit, points in zip(units, everything, strict=True)
    ]

    def plan_at(doubling: int, options: list[list[Point]], longest_prompt: float = math.inf) -> Point:
        seconds = 2.0**doubling * price * start.time / max_kl
        best = [each.precisions for each in _cheapest(options, start, seconds, longest_prompt)]
        return predictor.point(top | {name: each[name] for each in best for name in top if each[name] != top[name]})

    def measured_cost(point: Point) -> float:
        return point.time / start.time + price * trials.budget_share(point.precisions)

    def is_surprise(point: Point) -> bool:
        return trials.budget_share(point.precisions) > SURPRISE * point.noise / max_kl

    points = [plan_at(each, small) for each in DOUBLINGS]
    wished = DOUBLINGS.index(0)
    while wished + 1 < len(points) and is_surprise(points[wished]):
        later = next((at for at in range(wished, len(points)) if points[at].noise < points[wished].noise / SURPRISE), 0)
        if not later or measured_cost(points[later]) >= measured_cost(points[wished]):
            break
        wished = later
    floats = predictor.point({name: WEIGHTS if each.is_integer else each for name, each in top.items()})
    longest = _longest_prompt(partial(plan_at, DOUBLINGS[wished], small), floats, trials)
    order = [plan_at(each, small, longest) for each in DOUBLINGS[wished:]] if longest else [floats]
    safer = (plan_at(each, everything, longest) for each in DOUBLINGS if longest)
    order += [*(each for each in safer if each.noise < order[-1].noise), floats, *predictor.leaving_int8(floats)]
    order = list({tuple(point.precisions.values()): point for point in order}.values())
    precisions, bargain = order[first_accepted(order, trials)].precisions, WORTH_ITS_TIME if longest else NO_FASTER
    kept, wanted = (_count(each.precisions, attrgetter("in_blocks")) for each in (order[0], points[wished]))
    gave_up_blocks = kept < wanted and precisions == order[0].precisions
    return Selection(
        precisions,
        {
            name: bargain if precision == order[0].precisions[name] else FOR_THE_GATE
            for name, precision in precisions.items()
            if precision != top[name]
        },
        SLOW_BLOCKS * gave_up_blocks if longest else NO_FASTER_NOTE,
    )


def _cheapest(options: list[list[Point]], start: Point, seconds: float, longest_prompt: float) -> list[Point]:
    """One of each unit's options, which differ from `start` in that unit alone. Noise costs that many `seconds`.

    If no choice reads a prompt within the limit, it is the one that comes nearest.
    """

    def cost(point: Point) -> float:
        return (point.time - start.time + seconds * (point.noise - start.noise)) / start.time

    def delay(point: Point) -> float:
        return (point.prompt_time - start.prompt_time) / start.prompt_time

    chosen, allowed = [min(unit, key=cost) for unit in options], longest_prompt / start.prompt_time - 1
    if not options or sum(map(delay, chosen)) <= allowed:
        return chosen
    from scipy import optimize, sparse  # Slow to import, and most runs never get here.

    points = [point for unit in options for point in unit]
    units = sparse.block_diag([sparse.coo_array([[1] * len(unit)]) for unit in options])
    one_each = optimize.LinearConstraint(units, 1, 1)
    in_time = optimize.LinearConstraint([list(map(delay, points))], ub=allowed)
    costs = [cost(point) - cost(best) for unit, best in zip(options, chosen, strict=True) for point in unit]
    found = optimize.milp(costs, integrality=1, constraints=[one_each, in_time], options={"mip_rel_gap": 0.02})
    return list(compress(points, found.x.round())) if found.success else [min(unit, key=delay) for unit in options]


def _longest_prompt(plan_within: Callable[[float], Point], floats: Point, trials: Trials) -> float:
    """The predicted time within which a plan must read a prompt to pass the gate, or 0 if float compute is better.

    Without VNNI, block-wise kernels read a prompt more slowly than FP32. Only races tell by how much: the gate's FP32
    model has none of our fusions, and a profile overstates small operators.
    """
    plan, wanted = plan_within(math.inf), trials.min_speedup * HEADROOM
    if not wanted or not _count(plan.precisions, attrgetter("is_integer")):
        return math.inf
    if plan.prompt_time * wanted <= floats.prompt_time:
        return floats.prompt_time / wanted
    won, lost, longest, fastest = 0.0, math.inf, math.inf, 0.0
    raced: list[Point] = []
    while plan not in raced and len(raced) < RACES:
        raced.append(plan)
        speed, token = trials.speeds(plan.precisions)
        if not token.reaches(min(trials.min_speedup, 1)):
            return won or fastest * ROUNDING
        if speed.speedup < trials.min_speedup:
            lost = min(lost, plan.prompt_time)
            fastest = lost if speed.reaches(min(trials.min_speedup, 1)) else fastest
        elif longest == math.inf:
            return plan.prompt_time * max(speed.speedup / wanted, ROUNDING)
        elif speed.speedup <= wanted * HEADROOM:
            return longest
        else:
            won = max(won, longest)
        longest = min(plan.prompt_time * speed.speedup / wanted, lost / HEADROOM)
        plan = plan_within(longest)
    # Where none wins, the fastest is still better than float compute if it is about as fast as FP32.
    return won or (fastest * ROUNDING if plan in raced else longest)


def _count(precisions: Precisions, is_counted: Callable[[Precision], bool]) -> int:
    return sum(map(is_counted, precisions.values()))


def _needs_no_ranges(unit: list[Precisions]) -> bool:
    """Whether it has integer kernels besides the static one, which comes first."""
    return any(precision.is_integer for each in unit[1:] for precision in each.values())
