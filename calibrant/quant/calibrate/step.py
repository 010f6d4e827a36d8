"""The `calibrate` step: streams rows through the float graph, and keeps ranges and samples of its variables."""

import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from calibrant.config.quantization import CalibrationOptions
from calibrant.data.batch import Batch
from calibrant.data.dataset import Dataset
from calibrant.graph.memory.buffers import MemoryPlan, plan_memory
from calibrant.progress import track
from calibrant.quant.calibrate.noisy_copies import noisy_copies
from calibrant.quant.calibrate.observer import Observer, counted_values
from calibrant.quant.calibrate.probe import Probe
from calibrant.quant.calibrate.statistics import Range, Statistics, Stream, put_ranges
from calibrant.quant.spec.plan import Plan
from calibrant.records import Ref
from calibrant.runtime.workers import MOST_WORKERS, THREADS_EACH, in_parallel
from calibrant.store.objects import Store


def collect_statistics(
    store: Store, *, graph: Ref, plan: Ref, rows: Ref, options: CalibrationOptions, shard: tuple[int, int] = (0, 1)
) -> Ref:
    planned, dataset = Plan.get(store, plan), Dataset(store, rows)
    names = [variable.value for variable in planned.variables]
    probe = Probe(
        store, graph, values=names, shapes=counted_values(planned), source=dataset.source, threads=THREADS_EACH
    )
    observer = Observer(
        planned, probe, options.sampled_positions / len(dataset), generates=bool(dataset.source.outputs)
    )
    # Shards take turns at the batches, so every machine must cut the same ones, whatever its cores.
    fitting = (
        options.memory_limit_mb * 2**20 // (MOST_WORKERS * _row_bytes(store, graph, probe, dataset))
        if dataset.batched
        else 1
    )
    size = max(1, min(options.batch_size, fitting))
    has_convs = any(layer.kind == "conv" for layer in planned.layers)
    copied = round(len(dataset) * options.noisy_share / 2) if has_convs and not dataset.source.outputs else 0
    noisy_keys: list[int] = []

    def batches() -> Iterator[Batch]:
        yield from dataset.batches(size, shard=shard)
        for batch in dataset.batches(size, limit=copied, shard=shard) if copied else ():
            for copy in noisy_copies(batch):
                noisy_keys.extend(copy.keys.tolist())
                yield copy

    count, multiplies = 0, Counter[str]()
    ranges = [Range.empty(variable.channels) for variable in planned.variables]
    files: dict[Any, tuple[Path, int]] = {}
    with TemporaryDirectory(dir=store.scratch) as folder:
        observed = in_parallel(observer.observe, batches())
        for seen in track(observed, "Calibrating", math.ceil(len(dataset) / shard[1]), lambda seen: seen.rows):
            count += seen.rows
            multiplies.update(seen.multiplies)
            ranges = [old.merged(new) for old, new in zip(ranges, seen.ranges, strict=True)]
            for name, records in seen.samples.items():
                path, _ = files.setdefault(name, (Path(folder, str(len(files))), records["values"].shape[1]))
                with path.open("ab") as file:
                    file.write(records.data)
        parts = in_parallel(lambda file: store.put_file(file[0].rename, ".bin"), files.values())
        streams = {name: Stream(width=files[name][1], parts=(part,)) for name, part in zip(files, parts, strict=True)}
    return Statistics(
        rows=count,
        noisy_keys=tuple(sorted(noisy_keys)),
        ranges=put_ranges(store, names, ranges),
        variables={name: stream for name, stream in streams.items() if isinstance(name, int)},
        patches={name: stream for name, stream in streams.items() if isinstance(name, str)},
        multiplies={product.name: multiplies[product.name] for product in planned.products},
    ).put(store)


def _row_bytes(store: Store, graph: Ref, probe: Probe, dataset: Dataset) -> int:
    """The graph's own peak, and every variable at once: a probed run holds them all."""
    feeds = dataset.typical_batch(1).feeds
    memory = plan_memory(store, graph=graph, shapes={name: feed.shape for name, feed in feeds.items()})
    held = sum(array.nbytes for arrays in probe.run(feeds)[0].values() for array in arrays)
    return max(MemoryPlan.get(store, memory).peak_bytes + held, 1)
