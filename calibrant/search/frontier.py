"""Orders plans from the fastest to the most accurate, by what the sensitivities and costs predict."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from calibrant.quant.emit.weights import variant_for
from calibrant.quant.plan.region import integer_region
from calibrant.quant.spec.fit import Fitted
from calibrant.quant.spec.plan import Plan
from calibrant.quant.spec.precision import BLOCKS8, DYNAMIC, FLOAT, STATIC, WEIGHTS, Precision, Precisions
from calibrant.search.costs import Costs
from calibrant.search.eligibility import dense_units, top_precisions
from calibrant.search.sensitivity import Sensitivity
from calibrant.targets.table import Target

# Moves are ranked afresh this often, as neighbours in an integer chain change each other's worth.
MOST_RANKINGS = 24
RANKING_BUDGET = 1_000_000
# Plans whose times are this close are equally fast, and not worth a trial each.
TIE = 0.004
HUGE_MOVE = 0.25
# A generative model's time is that of a prompt and this many tokens.
TOKENS_IN_AN_ANSWER = 32


@dataclass(frozen=True)
class Point:
    precisions: Precisions
    noise: float
    time: float
    prompt_time: float
    """The part of the time before a generative model's first token."""


class Predictor:
    def __init__(
        self, plan: Plan, fitted: Fitted, sensitivity: Sensitivity, costs: Costs, target: Target, least_int8: float
    ) -> None:
        self._plan, self._fitted, self._target = plan, fitted, target
        self._sensitivity, self._costs = sensitivity, costs
        self._users, self._least_int8 = plan.users(), least_int8
        self._between = [DYNAMIC] * bool(sensitivity.dynamic) + [BLOCKS8] * bool(costs.blocks)
        self.convs = [layer.name for layer in plan.layers if layer.writes is not None]
        self._weight_noises: dict[tuple[str, ...], float] = {}
        self._sizes = {name: math.prod(users[0].shape) for name, users in self._users.items()}
        self._all_weights = sum(self._sizes.values()) + plan.other_weights

    def point(self, precisions: Precisions) -> Point:
        region = integer_region(self._plan, precisions, self._fitted.encodings, chains=self._target.integer_chains)
        dynamic = {layer.source for layer in self._plan.layers if precisions[layer.name] == DYNAMIC}
        felt = self._sensitivity
        noise = sum(felt.static[index] for index in region.rounded)
        noise += sum(felt.dynamic[index] for index in dynamic)
        blocks = {layer.source for layer in self._plan.layers if precisions[layer.name] == BLOCKS8}
        noise += sum(felt.blocks.get(index, 0) for index in blocks)
        noise += sum(self._weight_noise(name, precisions) for name in self._users)
        first, token = (
            costs.total(precisions, region, dynamic) if costs else 0 for costs in (self._costs, self._costs.token)
        )
        return Point(precisions, noise, first + TOKENS_IN_AN_ANSWER * token, first)

    def alternatives(self, top: Precisions) -> list[list[Precisions]]:
        """For each Conv and each unit of dense layers, the precisions that it can take, with `weights` last."""
        tops = [top, *(top_precisions(self._plan, self._fitted, each) for each in (*self._between, WEIGHTS))]
        units = [*dense_units(self._plan), *([name] for name in self.convs)]
        return [
            [{name: each[name] for name in unit} for each in tops] for unit in units if STATIC in map(top.get, unit)
        ]

    def of_layers(self, top: Precisions) -> dict[str, float]:
        """Each layer's own noise at its top precision: that of its weight, and of its input and output in integers."""
        noises = {}
        for weight, users in self._users.items():
            for layer in users:
                ends = (layer.reads, layer.writes) if top[layer.name].is_integer else ()
                felt = self._sensitivity.blocks if top[layer.name].in_blocks else self._sensitivity.static
                noises[layer.name] = self._weight_noise(weight, top) + sum(
                    felt.get(index, 0) for index in ends if index is not None
                )
        return noises

    def leaving_integers(self, top: Precisions, lower: Precision) -> list[Point]:
        """Plans that take layers down to `lower`, from the noisiest plan to the least noisy."""
        start, moves = self.point(top), self._moves(top, lower)
        # One huge layer, such as a language model's head, may cost far more time than the gate calls for.
        small = [move for move in moves if self.point(top | move).time < start.time * (1 + HUGE_MOVE)]
        paths = [self._path(start, each, lower) for each in ([moves] if len(small) == len(moves) else [small, moves])]
        if lower == WEIGHTS:
            paths.append(self._runs(top))
        return sorted([start, *(point for path in paths for point in path)], key=lambda point: -point.noise)

    def _runs(self, top: Precisions) -> Iterator[Point]:
        """Takes the first Convs to float compute, or the last. A run leaves 8 bits once; single layers do each time."""
        convs = [name for name in self.convs if top[name] == STATIC]
        for cut in range(1, len(convs)):
            for run in (convs[:cut], convs[cut:]):
                yield self.point(top | dict.fromkeys(run, WEIGHTS))

    def _path(self, point: Point, moves: list[Precisions], lower: Precision) -> Iterator[Point]:
        """Makes the moves that save most noise for their time first."""
        top = point.precisions
        at_once = math.ceil(len(moves) / min(MOST_RANKINGS, math.ceil(RANKING_BUDGET / (len(moves) ** 2 + 1))))
        while moves:
            moves = sorted(moves, key=lambda move: -_worth(point, self.point(point.precisions | move)))
            for move in moves[:at_once]:
                after = self.point(point.precisions | move)
                still_open = all(point.precisions[name].is_integer for name in move if top[name].is_integer)
                helps = {*move.values()} == {lower} or after.noise < point.noise
                if still_open and helps and (lower.is_quantized or self._room(after) >= 0):
                    point = after
                    yield point
            moves = moves[at_once:]

    def leaving_int8(self, point: Point, *, spare: float | None = None) -> Iterator[Point]:
        """Takes weights from `weights` to `float` by noise for their size, as far as the gate lets it.

        With `spare`, at most that share, and only weights that are noisier for their size than the whole model.
        """
        room = min(self._room(point), 1 if spare is None else spare) * self._all_weights
        idle = (
            name for name, users in self._users.items() if all(point.precisions[each.name] == WEIGHTS for each in users)
        )
        noises = {name: self._weight_noise(name, point.precisions) for name in idle}
        for name in sorted(noises, key=lambda name: -noises[name] / self._sizes[name]):
            size = self._sizes[name]
            if size <= room and (spare is None or noises[name] / size > point.noise / self._all_weights):
                room -= size
                floats: Precisions = {layer.name: FLOAT for layer in self._users[name]}
                point = replace(point, precisions=point.precisions | floats, noise=point.noise - noises[name])
                yield point

    def _room(self, point: Point) -> float:
        """The share of weights that may still become float."""
        return self._plan.int8_share(point.precisions) - self._least_int8

    def _weight_noise(self, name: str, precisions: Precisions) -> float:
        users = self._users[name]
        key = name, *(precisions[layer.name] for layer in users)
        if key not in self._weight_noises:
            is_rounded = any(precisions[layer.name].is_quantized for layer in users)
            variant = variant_for(self._fitted, users, precisions)
            self._weight_noises[key] = self._sensitivity.weights[name][variant] * is_rounded
        return self._weight_noises[key]

    def _moves(self, top: Precisions, lower: Precision) -> list[Precisions]:
        """Dense layers that read one variable move together: its error stays until the last of them has left."""
        units = defaultdict(list)
        for layer in self._plan.layers:
            if top[layer.name] == STATIC or (top[layer.name].is_integer and lower == FLOAT):
                units[layer.name if layer.kind == "conv" else layer.reads].append(layer.name)
        moves: list[Precisions] = [dict.fromkeys(names, lower) for names in units.values()]
        if lower == WEIGHTS:
            between = (each for unit in self.alternatives(top) for each in unit[1:])
            moves += [move for move in between if any(precision.is_integer for precision in move.values())]
        return moves


def _worth(before: Point, after: Point) -> float:
    """Noise saved for the time spent. A move that saves time too comes first."""
    return (before.noise - after.noise + 1e-30) / max(after.time - before.time, before.time * 1e-9)


def undominated(points: list[Point]) -> list[Point]:
    """Of points in order of rising accuracy, those that no later one beats for speed."""
    kept: list[Point] = []
    for point in reversed(points):
        if not kept or point.time < kept[-1].time * (1 - TIE):
            kept.append(point)
    return kept[::-1]
