"""Walks the order of plans to the one that best meets the aims: pass with a margin, stay INT8, be fast, be accurate."""

from bisect import bisect_left
from dataclasses import dataclass

from calibrant.config.quantization import SearchOptions
from calibrant.quantization.plan import INTEGER_RUNGS, Rung
from calibrant.search.frontier import Point, Predictor, Rungs, undominated
from calibrant.search.trials import Trials

NO_FASTER = "integer compute does not make the model faster here"
FOR_THE_GATE = "the outputs are sensitive to it, and the gate demands a higher precision"
CHEAP: dict[Rung, str] = {
    "dynamic": "a scale for each token adds less error, at little cost in time",
    "weights": "float compute adds less error, at little cost in time",
    "float": "float weights add less error, at little cost in size",
}
# Below these, a profile is too rough to tell that integers win, and the two plans are raced.
TRUSTED_SPEEDUP, TRUSTED_SECONDS = 1.4, 0.01
# Spare time is spent only while each 1% of it takes away this many percent of the noise.
NOISE_FOR_TIME = 6


@dataclass(frozen=True)
class Decision:
    rungs: Rungs
    reasons: dict[str, str]
    """For each layer that was taken down."""
    note: str = ""


def closest_plan(top: Rungs, predictor: Predictor, trials: Trials) -> Decision:
    """As few layers in float as the gate allows."""
    points = predictor.leaving_integers(top, "float")
    points += predictor.leaving_int8(points[-1])
    rungs = points[_first_accepted(points, trials)].rungs
    return Decision(rungs, {name: FOR_THE_GATE for name in top if rungs[name] != top[name]})


def fastest_plan(
    top: Rungs, predictor: Predictor, trials: Trials, options: SearchOptions, *, race: bool, timed: bool
) -> Decision:
    # The order ends in float compute throughout, even where that is predicted to be no more accurate.
    floats: Rungs = {name: "weights" if rung in INTEGER_RUNGS else rung for name, rung in top.items()}
    path = undominated([*predictor.leaving_integers(top, "weights"), predictor.point(floats)])
    points = [[each, *predictor.leaving_int8(each, spare=options.float_share)][-1] for each in path]
    in_float = len(points) - 1
    points += predictor.leaving_int8(points[-1])
    quickest = 0
    wished = chosen = _within_slack(points[: in_float + 1], quickest, options.speed_slack)
    if not trials.accepts(points[wished].rungs):
        chosen += _first_accepted(points[wished:], trials)
        calmer = _within_slack(points[: max(in_float, chosen) + 1], chosen, options.speed_slack)
        chosen = calmer if trials.accepts(points[calmer].rungs) else chosen
    fast, slow = points[chosen], points[in_float]
    trusted = timed and slow.time > max(TRUSTED_SECONDS, TRUSTED_SPEEDUP * fast.time)
    if chosen < in_float and race and not trusted and not trials.outruns(fast.rungs, slow.rungs):
        quickest = wished = in_float
        chosen = in_float + _first_accepted(points[in_float:], trials)
    rungs = points[chosen].rungs
    if race and chosen < in_float:
        # A float Conv among integer ones makes the runtime change layouts, at a cost that the table does not show.
        whole = rungs | {name: top[name] for name in predictor.convs}
        if whole != rungs and trials.accepts(whole) and trials.outruns(whole, rungs, options.speed_slack * timed):
            rungs = whole

    def reason(name: str, rung: Rung) -> str:
        if rung == "weights" == path[quickest].rungs[name]:
            return NO_FASTER
        spared = rung == "float" == points[min(chosen, in_float)].rungs[name]
        return CHEAP[rung] if spared or rung == points[wished].rungs[name] else FOR_THE_GATE

    note = ""
    if "static" in top.values() and set(rungs.values()).isdisjoint(INTEGER_RUNGS):
        cause = "is no faster on this machine" if wished == in_float else "is not accurate enough to be faster"
        note = f"Integer compute {cause}: weights are INT8, and the model computes in float."
    return Decision(rungs, {name: reason(name, rung) for name, rung in rungs.items() if rung != top[name]}, note)


def _first_accepted(points: list[Point], trials: Trials) -> int:
    """If none is, the last and most accurate."""
    first = 0
    if len(points) > 1 and not trials.accepts(points[0].rungs):
        first = bisect_left(points, True, 1, len(points) - 1, key=lambda point: trials.accepts(point.rungs))
    trials.accepts(points[first].rungs)
    return first


def _within_slack(points: list[Point], first: int, slack: float) -> int:
    near = (index for index in range(first, len(points)) if points[index].time <= points[first].time * (1 + slack))
    return min(near, key=lambda index: points[index].noise * points[index].time ** NOISE_FOR_TIME)
