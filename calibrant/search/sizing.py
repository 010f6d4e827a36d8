"""Chooses the most accurate plan whose files fit in `max_size`: which weights get 4 bits in place of 8."""

from collections.abc import Callable

import numpy as np

from calibrant.quant.emit.weights import variant_for
from calibrant.quant.spec.fit import Fitted, Rounded
from calibrant.quant.spec.plan import Plan
from calibrant.quant.spec.precision import BLOCKS4, BLOCKS8, TABLE4, WEIGHTS, Precisions
from calibrant.search.eligibility import top_precisions
from calibrant.search.sensitivity import Sensitivity
from calibrant.search.size_limit import SizeLimit, out_of_reach
from calibrant.search.strategy import Selection
from calibrant.store.objects import Store

TO_FIT = "of all the ways to fit in max_size, 4 bits here add the least error"
# Bytes are counted in this many steps of all that can be saved.
STEPS = 16384


def fitting_plan(
    store: Store, plan: Plan, fitted: Fitted, felt: Sensitivity, limit: SizeLimit, size_of: Callable[[Precisions], int]
) -> Selection:
    """`size_of` gives the bytes of a plan's files."""
    top, users = top_precisions(plan, fitted, BLOCKS8), plan.users()
    moves: list[Precisions] = []
    saved, added = [], []
    for weight, layers in users.items():
        if not (low := fitted.weights.get((weight, BLOCKS4)) or fitted.weights.get((weight, TABLE4))):
            continue
        high = fitted.weights[weight, variant_for(fitted, layers, top)]
        if (fewer := limit.copies[weight] * (_bytes(store, high) - _bytes(store, low))) > 0:
            lower = {BLOCKS8: BLOCKS4, WEIGHTS: WEIGHTS}
            moves.append({each.name: TABLE4 if each.kind == "table" else lower[top[each.name]] for each in layers})
            saved.append(fewer)
            added.append(max(felt.weights[weight][low.variant] - felt.weights[weight][high.variant], 0))
    precisions, needed = top, 0
    while (size := size_of(precisions)) > limit.most_bytes:
        if needed >= sum(saved):
            raise out_of_reach(limit.most_bytes, size)
        # The first round knows the size but for a few nodes, which the later ones make up for.
        done = sum(each for move, each in zip(moves, saved, strict=True) if move.items() <= precisions.items())
        needed = min(done + size - limit.most_bytes, sum(saved))
        precisions = top | {name: each for at in _cheapest(saved, added, needed) for name, each in moves[at].items()}
    return Selection(precisions, {name: TO_FIT for name in top if precisions[name] != top[name]})


def _bytes(store: Store, rounded: Rounded) -> int:
    return rounded.scales.nbytes + sum(store.path(file).stat().st_size for file in rounded.files)


def _cheapest(saved: list[int], added: list[float], needed: int) -> list[int]:
    """The items that save at least `needed` and add least: a knapsack, as one table may be a quarter of the model."""
    unit = max(sum(saved) // STEPS, 1)
    steps, goal = [each // unit for each in saved], -(-needed // unit)
    if goal > sum(steps):
        return list(range(len(saved)))
    least, taken = np.where(np.arange(goal + 1), np.inf, 0), []
    for count, noise in zip(steps, added, strict=True):
        with_it = least[np.maximum(np.arange(goal + 1) - count, 0)] + noise
        taken.append(with_it < least)
        least = np.minimum(least, with_it)
    chosen = []
    for at in reversed(range(len(steps))):
        if taken[at][goal]:
            chosen.append(at)
            goal = max(goal - steps[at], 0)
    return chosen
