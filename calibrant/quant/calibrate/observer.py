"""Reduces one batch's activations to ranges and samples."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from calibrant.arrays import Array, Floats, Indices
from calibrant.data.batch import Batch
from calibrant.quant.calibrate.probe import Probe, Seen
from calibrant.quant.calibrate.sampling import SampledValues, by_row, fold_of, patches, pick
from calibrant.quant.calibrate.statistics import Range, to_records
from calibrant.quant.spec.plan import Layer, MultiplyCount, Plan, Variable

# A variable whose channels cannot be told apart is sampled by single values, so it takes more of them.
SINGLE_VALUES_PER_POSITION = 16
# A Conv's covariances are small, so they need fewer positions than a dense layer's.
CONV_SHARE = 0.5
FEWEST_ROWS_FOR_ALL_PATCHES = 64

Picked = tuple[np.uint64, Indices, Floats]


@dataclass(frozen=True)
class Observation:
    rows: int
    ranges: list[Range]
    samples: dict[int | str, Array]
    """Records, by variable or by the Conv whose patches they are."""
    multiplies: dict[str, float]


class Observer:
    def __init__(self, plan: Plan, probe: Probe, positions_per_row: float, *, generates: bool = False) -> None:
        self._generates = generates
        self._plan, self._probe, self._positions = plan, probe, positions_per_row

    def observe(self, batch: Batch) -> Observation:
        values, shapes, _ = self._probe.run(batch.feeds)
        filled = {name: [array for array in arrays if array.size] for name, arrays in values.items()}
        ranges = [Range.empty(variable.channels) for variable in self._plan.variables]
        picked: dict[int | str, list[Picked]] = {
            index: list(self._scan(variable, self._felt(variable, filled), batch, ranges[index]))
            for index, variable in enumerate(self._plan.variables)
        }
        for layer in self._plan.layers:
            if _needs_patches(self._plan, layer):
                picked[layer.name] = list(self._patches(layer, filled[layer.input], batch))
        records = {name: to_records(_sample(each)) for name, each in picked.items() if each}
        real = len(batch) / batch.fed_rows
        multiplies = {product.name: _count_multiplies(product, shapes) * real for product in self._plan.products}
        return Observation(len(batch), ranges, {name: each for name, each in records.items() if len(each)}, multiplies)

    def _felt(self, variable: Variable, seen: Seen) -> list[Floats]:
        """A residual branch's lowest values only switch a Relu off, and its range need not reach them."""
        arrays = seen[variable.value]
        others = [] if variable.added_to is None else seen[self._plan.variables[variable.added_to].value]
        if [each.shape for each in others] != [each.shape for each in arrays]:
            return arrays
        return [np.maximum(array, -other.clip(0)) for array, other in zip(arrays, others, strict=True)]

    def _scan(self, variable: Variable, arrays: list[Floats], batch: Batch, seen: Range) -> Iterator[Picked]:
        """Widens `seen` to the variable's finite values, and picks some positions."""
        if self._generates and variable.axis == -1 and len(arrays) > 1:
            # A prompt and the steps after it are one run of tokens.
            arrays = [np.concatenate([array.reshape(-1, variable.channels) for array in arrays])[None]]
        share = SINGLE_VALUES_PER_POSITION if variable.channels == 1 else CONV_SHARE if variable.axis == 1 else 1
        visits, quota = self._spread(len(arrays), share)
        folds = fold_of(batch.keys)
        for visit, array in enumerate(arrays):
            for key, fold, row in zip(batch.keys, folds, by_row(array, variable, batch), strict=False):
                if not len(row):
                    continue
                low, high = row.min(0), row.max(0)
                if not (np.isfinite(low) & np.isfinite(high)).all():
                    finite = np.isfinite(row)
                    low, high = row.min(0, where=finite, initial=np.inf), row.max(0, where=finite, initial=-np.inf)
                np.minimum(seen.low[fold], low, out=seen.low[fold])
                np.maximum(seen.high[fold], high, out=seen.high[fold])
                seen.count[fold] += len(row)
                if visit in visits:
                    # Classifiers read the first token, and decoders park their attention on it.
                    positions = pick(key, len(row), quota, visit, with_first=variable.axis == -1 and quota > 1)
                    yield key, positions, row[positions]

    def _patches(self, layer: Layer, arrays: list[Floats], batch: Batch) -> Iterator[Picked]:
        assert layer.window is not None
        # A depthwise layer's patches are wide, but each of its covariances is tiny.
        share = CONV_SHARE * min(1, math.prod(layer.shape[1:]) / FEWEST_ROWS_FOR_ALL_PATCHES)
        visits, quota = self._spread(len(arrays), share)
        for visit in sorted(visits):
            images = arrays[visit]
            each = max(len(images) // batch.fed_rows, 1)
            for place, image in enumerate(images[: each * len(batch)]):
                key, salt = batch.keys[place // each], visit * each + place % each
                yield key, *patches(image, layer.window, key, math.ceil(quota / each), salt)

    def _spread(self, visits: int, share: float) -> tuple[set[int], int]:
        """Shares a row's quota among the iterations of a loop."""
        quota = math.ceil(self._positions * share)
        return set(pick(np.uint64(0), visits, quota, 0, with_first=True).tolist()), math.ceil(quota / max(visits, 1))


def counted_values(plan: Plan) -> list[str]:
    """The values whose shapes give the number of multiplications."""
    return [name for product in plan.products for name in (product.value, product.inner) if name]


def _count_multiplies(product: MultiplyCount, shapes: Seen) -> float:
    total = product.factor * sum(math.prod(shape.tolist()) for shape in shapes[product.value])
    if product.inner is None:
        return float(total)
    # An operand from an outer scope is seen less often than the result.
    return float(total * np.mean([shape[product.axis] for shape in shapes[product.inner]] or 0))


def _needs_patches(plan: Plan, layer: Layer) -> bool:
    if layer.reads is None or layer.window is None:
        return False
    return not layer.window.is_pointwise or plan.variables[layer.reads].channels == 1


def _sample(picked: list[Picked]) -> SampledValues:
    keys, positions, values = zip(*picked, strict=True)
    counts = [len(each) for each in positions]
    return SampledValues(np.repeat(np.array(keys), counts), np.concatenate(positions), np.concatenate(values))
