"""The gate's rows in shards: workers run the INT8 model, and `measure_accuracy` reads their outputs in order."""

from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from calibrant.arrays import Array, Feeds
from calibrant.evaluate.reference import Reference
from calibrant.graph.parts import open_in_runtime
from calibrant.records import Ref
from calibrant.runtime.protocol import Session
from calibrant.store.objects import Store


def run_shard(store: Store, *, emitted: Ref, reference: Ref, runtime: str, shard: tuple[int, int]) -> Ref:
    """Stores the model's outputs on every n-th batch of the reference. `shard` is (which, of how many)."""
    stored = Reference.get(store, reference)
    run = stored.drive(store, open_in_runtime(store, store.path(emitted), runtime))

    def write(path: Path) -> None:
        with path.open("wb") as file:
            for expected in islice(stored.batches(store), shard[0], None, shard[1]):
                for output in run(expected.batch.feeds):
                    np.save(file, output, allow_pickle=False)

    return store.put_file(write, ".bin")


def replay(store: Store, shards: Sequence[Ref], outputs: int) -> Session:
    """Stands in for the model, for a caller that feeds each of the reference's batches once, in order."""
    turns, offsets = cycle(range(len(shards))), [0] * len(shards)

    def run(feeds: Feeds) -> list[Array]:
        turn = next(turns)
        with store.path(shards[turn]).open("rb") as file:
            file.seek(offsets[turn])
            arrays = [np.load(file) for _ in range(outputs)]
            offsets[turn] = file.tell()
        return arrays

    return run
