"""Walks the order of plans to the one that best meets the aims: pass with a margin, stay INT8, be fast, be accurate."""

from bisect import bisect_left
from dataclasses import dataclass

from calibrant.config.quantization import SearchOptions
from calibrant.quant.spec.precision import BLOCKS8, DYNAMIC, FLOAT, STATIC, WEIGHTS, Precision, Precisions
from calibrant.search.frontier import Point, Predictor, undominated
from calibrant.search.trials import Trials

NO_FASTER = "integer compute does not make the model faster here"
IN_FLOAT = "Integer compute {}: weights are INT8, and the model computes in float."
NO_FASTER_NOTE = IN_FLOAT.format("is no faster on this machine")
FOR_THE_GATE = "the outputs are sensitive to it, and the gate demands a higher precision"
CHEAP: dict[Precision, str] = {
    DYNAMIC: "a scale for each token adds less error, at little cost in time",
    BLOCKS8: "a scale for each block adds less error, at little cost in time",
    WEIGHTS: "float compute adds less error, at little cost in time",
    FLOAT: "float weights add less error, at little cost in size",
}
# Below each of these speed-ups or its seconds, a profile is too rough to tell that integers win: the plans are raced.
TRUSTED = {1.4: 0.01, 1.8: 0.003}
# Spare time is spent only while each 1% of it takes away this many percent of the noise.
NOISE_FOR_TIME = 6
WORTH_BLOCKS = 0.02
AS_GOOD, NEAR_THE_MARGIN = 1.15, 1.3


@dataclass(frozen=True)
class Selection:
    precisions: Precisions
    reasons: dict[str, str]
    """For each layer that was taken down."""
    note: str = ""


def closest_plan(top: Precisions, predictor: Predictor, trials: Trials) -> Selection:
    """As few layers in float as the gate allows."""
    points = predictor.leaving_integers(top, FLOAT)
    points += predictor.leaving_int8(points[-1])
    precisions = points[first_accepted(points, trials)].precisions
    return Selection(precisions, {name: FOR_THE_GATE for name in top if precisions[name] != top[name]})


def fastest_plan(
    top: Precisions, predictor: Predictor, trials: Trials, options: SearchOptions, *, race: bool, timed: bool
) -> Selection:
    # The order ends in float compute throughout, even where that is predicted to be no more accurate.
    floats: Precisions = {name: WEIGHTS if precision.is_integer else precision for name, precision in top.items()}
    path = undominated([*predictor.leaving_integers(top, WEIGHTS), predictor.point(floats)])
    path = [_standard_if_as_fast(point, top, predictor) for point in path]
    points = [[each, *predictor.leaving_int8(each, spare=options.float_share)][-1] for each in path]
    in_float = len(points) - 1
    points += predictor.leaving_int8(points[-1])
    quickest = 0
    wished = chosen = _within_slack(points[: in_float + 1], quickest, options.speed_slack)
    if not trials.accepts(points[wished].precisions):
        chosen += first_accepted(points[wished:], trials)
        calmer = _within_slack(points[: max(in_float, chosen) + 1], chosen, options.speed_slack)
        chosen = calmer if trials.accepts(points[calmer].precisions) else chosen
    fast, slow = points[chosen], points[in_float]
    trusted = timed and any(slow.time > max(seconds, speedup * fast.time) for speedup, seconds in TRUSTED.items())
    if chosen < in_float and race and not trusted and not trials.outruns(fast.precisions, slow.precisions):
        quickest = wished = in_float
        chosen = in_float + first_accepted(points[in_float:], trials)
    if chosen > in_float and trials.suffices(slow.precisions):
        chosen = in_float
    precisions = points[chosen].precisions
    if race and any(precisions[name] == STATIC for name in predictor.convs):
        # A float Conv among integer ones makes the runtime change layouts, at a cost that the table does not show.
        whole = precisions | {name: top[name] for name in predictor.convs}
        if (
            whole != precisions
            and trials.accepts(whole)
            and trials.outruns(whole, precisions, options.speed_slack * timed)
        ):
            precisions = whole

    def reason(name: str, precision: Precision) -> str:
        if precision == WEIGHTS == path[quickest].precisions[name]:
            return NO_FASTER
        spared = precision == FLOAT == points[min(chosen, in_float)].precisions[name]
        return CHEAP[precision] if spared or precision == points[wished].precisions[name] else FOR_THE_GATE

    note = ""
    if STATIC in top.values() and not any(each.is_integer for each in precisions.values()):
        note = NO_FASTER_NOTE if wished == in_float else IN_FLOAT.format("is not accurate enough to be faster")
    return Selection(
        precisions,
        {name: reason(name, precision) for name, precision in precisions.items() if precision != top[name]},
        note,
    )


def _standard_if_as_fast(point: Point, top: Precisions, predictor: Predictor) -> Point:
    """One block-wise layer ties the file to a recent ONNX Runtime, so together they must save some time."""
    moved: Precisions = {name: WEIGHTS for name, each in point.precisions.items() if each == BLOCKS8 != top[name]}
    standard = predictor.point(point.precisions | moved) if moved else point
    return standard if standard.time <= point.time * (1 + WORTH_BLOCKS) else point


def first_accepted(points: list[Point], trials: Trials) -> int:
    """If none is, the last and most accurate, or, where that misses narrowly, the first that is about as good."""
    first = 0
    if len(points) > 1 and not trials.accepts(points[0].precisions):
        first = bisect_left(points, True, 1, len(points) - 1, key=lambda point: trials.accepts(point.precisions))
    if not trials.accepts(points[first].precisions):
        # What is left may be the runtime's own error, as with OpenVINO in bfloat16.
        enough = min(trials.budget_share(points[first].precisions) * AS_GOOD, trials.margin * NEAR_THE_MARGIN, 1)
        if trials.budget_share(points[first].precisions) <= enough:
            first = bisect_left(points, True, 0, first, key=lambda each: trials.budget_share(each.precisions) <= enough)
    return first


def _within_slack(points: list[Point], first: int, slack: float) -> int:
    near = (index for index in range(first, len(points)) if points[index].time <= points[first].time * (1 + slack))
    return min(near, key=lambda index: points[index].noise * points[index].time ** NOISE_FOR_TIME)
