"""The `calibrate` step: streams rows through the float graph, and keeps ranges and samples of its variables."""

import math
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from calibrant.calibrate.probe import Probe, Seen
from calibrant.calibrate.sampling import Floats, Sample, by_row, fold_of, patches, pick
from calibrant.calibrate.statistics import Range, Statistics, Stream, append_sample, put_ranges
from calibrant.config.quantization import CalibrationOptions
from calibrant.data.batch import Batch
from calibrant.data.dataset import Dataset
from calibrant.progress import track
from calibrant.quantization.plan import Layer, Plan, Product
from calibrant.store.store import Ref, Store

# A variable whose channels cannot be told apart is sampled by single values, so it takes more of them.
SINGLE_VALUES_PER_POSITION = 16
POSITIONS_PER_WEIGHT_ROW = 32


def collect_statistics(
    store: Store, *, graph: Ref, plan: Ref, rows: Ref, options: CalibrationOptions, shard: tuple[int, int] = (0, 1)
) -> Ref:
    planned, dataset = Plan.get(store, plan), Dataset(store, rows)
    probe = Probe(store, graph, values=(each.value for each in planned.variables), shapes=counted_values(planned))
    total = len(dataset)
    batches = dataset.batches(_batch_size(probe, dataset, options), shard=shard)
    with TemporaryDirectory(dir=store.scratch) as folder:
        collector = _Collector(planned, Path(folder), options.sampled_positions, total)
        for batch in track(batches, "Calibrating", math.ceil(total / shard[1]), len):
            collector.add(batch, *probe.run(batch.feeds))
        return collector.finish(store).put(store)


def counted_values(plan: Plan) -> list[str]:
    """The values whose shapes give the number of multiplications."""
    return [name for product in plan.products for name in (product.value, product.inner) if name]


def count_multiplies(product: Product, shapes: Seen) -> float:
    sizes = [float(np.prod(shape)) for shape in shapes[product.value]]
    if product.inner is None:
        return sum(sizes) * product.factor
    # An operand from an outer scope is seen less often than the result.
    return sum(sizes) * float(np.mean([shape[-1] for shape in shapes[product.inner]] or 0))


def _batch_size(probe: Probe, dataset: Dataset, options: CalibrationOptions) -> int:
    """A probed run holds every variable at once, which is far more than the graph's own peak."""
    values, _ = probe.run(dataset.typical_batch(1).feeds)
    row_bytes = sum(array.nbytes for arrays in values.values() for array in arrays)
    return max(1, min(options.batch_size, options.memory_limit_mb * 2**20 // max(row_bytes, 1)))


class _Collector:
    def __init__(self, plan: Plan, folder: Path, positions: int, total_rows: int) -> None:
        self.plan, self.folder, self.positions, self.total_rows = plan, folder, positions, total_rows
        self.rows = 0
        self.ranges = [Range.empty(variable.channels) for variable in plan.variables]
        self.multiplies = {product.name: 0.0 for product in plan.products}
        self.files: dict[int | str, tuple[Path, int]] = {}

    def add(self, batch: Batch, values: Seen, shapes: Seen) -> None:
        self.rows += len(batch)
        for product in self.plan.products:
            self.multiplies[product.name] += count_multiplies(product, shapes) * len(batch) / batch.fed_rows
        for index, variable in enumerate(self.plan.variables):
            self._add_variable(index, [array for array in values[variable.value] if array.size], batch)
        for layer in self.plan.layers:
            if needs_patches(self.plan, layer):
                self._add_patches(layer, [array for array in values[layer.input] if array.size], batch)

    def finish(self, store: Store) -> Statistics:
        streams: dict[Any, Stream] = {
            name: Stream(width=width, parts=(store.put_file(path.rename, ".bin"),))
            for name, (path, width) in self.files.items()
            if path.stat().st_size
        }
        return Statistics(
            rows=self.rows,
            ranges=put_ranges(store, [variable.value for variable in self.plan.variables], self.ranges),
            variables={name: stream for name, stream in streams.items() if isinstance(name, int)},
            patches={name: stream for name, stream in streams.items() if isinstance(name, str)},
            multiplies=self.multiplies,
        )

    def _add_variable(self, index: int, arrays: list[Floats], batch: Batch) -> None:
        variable, seen = self.plan.variables[index], self.ranges[index]
        visits, quota = self._spread(len(arrays), SINGLE_VALUES_PER_POSITION if variable.channels == 1 else 1)
        folds, picked = fold_of(batch.keys), []
        for visit, array in enumerate(arrays):
            for key, fold, row in zip(batch.keys, folds, by_row(array, variable, batch), strict=False):
                if not len(row):
                    continue
                low, high = row.min(0), row.max(0)
                if not np.isfinite(high - low).all():
                    finite = np.isfinite(row)
                    low, high = row.min(0, where=finite, initial=np.inf), row.max(0, where=finite, initial=-np.inf)
                np.minimum(seen.low[fold], low, out=seen.low[fold])
                np.maximum(seen.high[fold], high, out=seen.high[fold])
                seen.count[fold] += len(row)
                if visit in visits:
                    positions = pick(key, len(row), quota, visit)
                    picked.append((key, positions, row[positions]))
        self._keep(index, picked)

    def _add_patches(self, layer: Layer, arrays: list[Floats], batch: Batch) -> None:
        assert layer.window is not None
        # A depthwise layer's patches are wide, but each of its small covariances needs few of them.
        enough = POSITIONS_PER_WEIGHT_ROW * math.prod(layer.shape[1:])
        visits, quota = self._spread(len(arrays), min(1, enough / self.positions))
        picked = []
        for visit in sorted(visits):
            images = arrays[visit]
            each = max(len(images) // batch.fed_rows, 1)
            for place, image in enumerate(images[: each * len(batch)]):
                key, salt = batch.keys[place // each], visit * each + place % each
                picked.append((key, *patches(image, layer.window, key, math.ceil(quota / each), salt)))
        self._keep(layer.name, picked)

    def _spread(self, visits: int, multiple: float) -> tuple[set[int], int]:
        """Shares a row's quota among the iterations of a loop."""
        quota = math.ceil(self.positions * multiple / self.total_rows)
        return set(pick(np.uint64(0), visits, quota, 0).tolist()), math.ceil(quota / max(visits, 1))

    def _keep(self, name: int | str, picked: Sequence[tuple[Any, Any, Floats]]) -> None:
        if picked:
            keys, positions, values = zip(*picked, strict=True)
            counts = [len(each) for each in positions]
            sample = Sample(np.repeat(np.array(keys), counts), np.concatenate(positions), np.concatenate(values))
            path, _ = self.files.setdefault(name, (self.folder / str(len(self.files)), sample.values.shape[1]))
            append_sample(path, sample)


def needs_patches(plan: Plan, layer: Layer) -> bool:
    if layer.reads is None or layer.window is None:
        return False
    return not layer.window.is_pointwise or plan.variables[layer.reads].channels == 1
