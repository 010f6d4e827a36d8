"""Chooses precisions for a generative model, by a price on error.

Its errors build up over a text, and block-wise weights keep them far below the gate's limit at nearly the same speed.
So the fastest plan that passes is a bad bargain here.
"""

from calibrant.quant.spec.precision import BLOCKS8, WEIGHTS, Precisions
from calibrant.search.frontier import Point, Predictor
from calibrant.search.strategy import FOR_THE_GATE, Selection, first_accepted
from calibrant.search.trials import Trials

WORTH_ITS_TIME = "errors build up as the model generates, and this one is not worth the time that it would save"
# Each plan has twice the price of the one before. The lowest is for speed alone, and the highest for accuracy.
DOUBLINGS = range(-8, 16)
# A trial with this many times the predicted error has the plan at as many times the price tried too.
SURPRISE = 2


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

    def plan_at(multiple: float, options: list[list[Point]]) -> Point:
        seconds = multiple * price * start.time / max_kl
        best = (min(unit, key=lambda each: each.time + seconds * each.noise).precisions for unit in options)
        return predictor.point(top | {name: each[name] for each in best for name in top if each[name] != top[name]})

    def measured_cost(point: Point) -> float:
        return point.time / start.time + price * trials.budget_share(point.precisions)

    def is_surprise(point: Point) -> bool:
        return trials.budget_share(point.precisions) > SURPRISE * point.noise / max_kl

    points = [plan_at(2.0**each, small) for each in DOUBLINGS]
    wished = DOUBLINGS.index(0)
    while wished + 1 < len(points) and is_surprise(points[wished]):
        later = next((at for at in range(wished, len(points)) if points[at].noise < points[wished].noise / SURPRISE), 0)
        if not later or measured_cost(points[later]) >= measured_cost(points[wished]):
            break
        wished = later
    # Both speeds are gated, and on some CPUs block-wise kernels read a prompt more slowly than FP32.
    floats = predictor.point({name: WEIGHTS if each.is_integer else each for name, each in top.items()})
    quick = next((at for at in range(wished, -1, -1) if points[at].prompt_time <= floats.prompt_time), wished)
    safer = (plan_at(2.0**each, everything) for each in DOUBLINGS)
    order = [
        *points[quick:],
        *(each for each in safer if each.noise < points[-1].noise),
        floats,
        *predictor.leaving_int8(floats),
    ]
    order = list({tuple(point.precisions.values()): point for point in order}.values())
    precisions = order[first_accepted(order, trials)].precisions
    return Selection(
        precisions,
        {
            name: WORTH_ITS_TIME if precision == points[quick].precisions[name] else FOR_THE_GATE
            for name, precision in precisions.items()
            if precision != top[name]
        },
    )


def _needs_no_ranges(unit: list[Precisions]) -> bool:
    """Whether it has integer kernels besides the static one, which comes first."""
    return any(precision.is_integer for each in unit[1:] for precision in each.values())
