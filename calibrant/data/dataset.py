"""Batches from stored rows."""

import json
import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property
from typing import BinaryIO

import numpy as np

from calibrant.arrays import Array, Feeds
from calibrant.data.batch import BOX_COLUMNS, Batch
from calibrant.data.feed_source import FeedSource, Workload
from calibrant.data.formats.table import place_of
from calibrant.data.generation.loop import Generator
from calibrant.data.stored import StoredArray, StoredRows, first_groups, get_index
from calibrant.data.vocabulary import Vocabulary
from calibrant.records import Ref
from calibrant.runtime.protocol import Session
from calibrant.store.objects import Store

TIMED_ROWS = 8


class Dataset:
    """Only the index is held in memory. Batches depend on the rows' content, not on their order in the user's file."""

    def __init__(self, store: Store, ref: Ref) -> None:
        self._store = store
        self._stored = stored = StoredRows.get(store, ref)
        self._index = get_index(store, stored)
        self.source = Generator(stored.generation) if stored.generation else FeedSource()
        # Rows end after different numbers of steps, so each generates alone.
        self.batched = stored.batched and not stored.generation
        self.has_labels = stored.label is not None
        self.has_whole_labels = self.has_labels and stored.whole_labels
        self.has_tags = self.has_labels and stored.ragged_labels == "tags"
        self.paired, self.has_queries = stored.paired, stored.has_queries
        self.token_ids = stored.token_ids
        self.notes = stored.notes
        starts = np.cumsum([0, *(field.rank for field in stored.fields)])
        self._padded_dims = [
            int(start) + 1 for field, start in zip(stored.fields, starts, strict=False) if field.padding is not None
        ]

    def __len__(self) -> int:
        return len(self._index)

    @cached_property
    def vocabulary(self) -> Vocabulary | None:
        return Vocabulary.get(self._store, self._stored.vocabulary) if self._stored.vocabulary else None

    def batches(self, size: int, *, limit: int | None = None, shard: tuple[int, int] = (0, 1)) -> Iterator[Batch]:
        """Batches of at most `size` rows, unless the model fixes the size. `shard` is (which, of how many)."""
        index = self._index if limit is None else first_groups(self._index, limit)
        return self.source.vary(self._batches_of(index, size, shard))

    def typical_batch(self, size: int) -> Batch:
        """A full batch of rows of about the median size, for timing."""
        size = self._batch_size(size)
        middle = len(self) // 2
        for run in self._runs(self._index):
            if middle < len(run):
                break
            middle -= len(run)
        start = max(0, min(middle - size // 2, len(run) - size))
        with self._store.path(self._stored.content).open("rb") as file:
            return self._read(file, run[start : start + size], size)

    def padded_batch(self, size: int) -> Batch:
        """A typical batch. If the model has a mask and no row is padded, a third of the first is hidden."""
        batch, stored = self.typical_batch(size), self._stored
        if stored.mask is None or batch.mask is not None or stored.generation:
            return batch
        mask = batch.feeds[stored.mask]
        mask[0, :: 1 if stored.pads_left else -1][: mask.shape[1] // 3] = stored.mask_values[1]
        return replace(batch, mask=self._real(batch.feeds))

    def spread_batches(self, count: int, size: int, *, as_given: bool = False) -> list[Batch]:
        """About `count` rows from small to large. `as_given` with the user's own padding; none if there was none."""
        ordered = np.concatenate(self._runs(self._index))
        count = min(count, len(ordered))
        chosen = ordered[(2 * np.arange(count) + 1) * len(ordered) // (2 * count)]
        if not as_given:
            return list(self._batches_of(chosen, size))
        given = self._stored.given and Dataset(self._store, self._stored.given)
        # Rows with padding of their own are never paired, so `pair` is their place in the whole index.
        return list(given._batches_of(given._index[chosen["pair"]], size)) if given else []

    def stored_rows(self, *, as_pixels: bool = False) -> Iterator[list[Array]]:
        """Each row's inputs and label, in the order of the index. `as_pixels` leaves images in 8 bits."""
        with self._store.path(self._stored.content).open("rb") as file:
            yield from (self._read_row(file, entry, as_pixels=as_pixels) for entry in self._index)

    def workloads(self, session: Session, rows: int | None) -> list[Workload]:
        """What to time. `session` is of any model that can make the feeds."""
        return self.source.workloads(session, self.typical_batch(rows or TIMED_ROWS), rows)

    def has_values(self, inputs: Collection[str]) -> bool:
        """Whether any row has an element in one of these inputs."""
        ends = np.cumsum([field.rank for field in self._stored.inputs])
        shapes = zip(self._stored.inputs, np.split(self._index["dims"], ends, 1), strict=False)
        return any(sizes.all(1).any() for field, sizes in shapes if field.name in inputs)

    def place(self, key: int) -> str:
        """Where the user finds the row with this key, such as "dev.tsv line 12"."""
        entry = self._index[self._index["key"] == np.uint64(key)][0]
        sources = self._store.path(self._stored.sources).read_bytes().decode().split("\0")
        return place_of(sources[entry["source"]], int(entry["row"]))

    def _batches_of(self, index: Array, size: int, shard: tuple[int, int] = (0, 1)) -> Iterator[Batch]:
        size = self._batch_size(size)
        chunks = [run[start : start + size] for run in self._runs(index) for start in range(0, len(run), size)]
        with self._store.path(self._stored.content).open("rb") as file:
            for chunk in chunks[shard[0] :: shard[1]]:
                yield self._read(file, chunk, self._stored.fixed_batch or len(chunk))

    def _batch_size(self, wanted: int) -> int:
        return self._stored.fixed_batch or (wanted if self.batched else 1)

    def _runs(self, index: Array) -> list[Array]:
        """Rows that can share a batch, small to large."""
        # The length of a ragged label, which is the last of the sizes, keeps no rows apart.
        dims = index["dims"][:, : -1 if self._stored.ragged_labels else None]
        rigid = np.delete(dims, self._padded_dims, axis=1)
        order = np.lexsort((index["group"], index["key"], *dims.T, *rigid.T, rigid.sum(axis=1)))
        changes = np.flatnonzero(np.diff(rigid[order], axis=0).any(axis=1)) + 1
        return np.split(index[order], changes)

    def _read(self, file: BinaryIO, chunk: Array, filled: int) -> Batch:
        stored = self._stored
        rows = [self._read_row(file, entry) for entry in chunk]
        repeated = [rows[position % len(rows)] for position in range(filled)]
        feeds = {
            field.name: _join([row[at] for row in repeated], field, stored.pads_left)
            for at, field in enumerate(stored.inputs)
        }
        labels: Array | None = None
        if stored.ragged_labels:
            parsed = (json.loads(row[-1].tobytes()) for row in rows)
            if stored.ragged_labels == "boxes":
                parsed = (np.array(boxes, np.float64).reshape(-1, BOX_COLUMNS) for boxes in parsed)
            labels = np.fromiter(parsed, object, len(rows))
        elif stored.label:
            labels = _join([row[-1] for row in rows], stored.label, stored.pads_left)
            labels = labels.astype(np.int64) if stored.whole_labels else labels
            if stored.classes:
                labels = np.where(labels < 0, labels, np.take(stored.classes, labels, mode="clip"))
        return Batch(
            feeds,
            rows=chunk["row"].copy(),
            keys=chunk["key"].copy(),
            fed_rows=filled if self.batched else 1,
            labels=labels,
            mask=self._real(feeds),
            pairs=chunk["pair"].copy() if stored.paired else None,
            groups=chunk["group"].copy() if stored.has_queries else None,
            vocabulary=self.vocabulary,
        )

    def _real(self, feeds: Feeds) -> Array | None:
        real = feeds[self._stored.mask] == self._stored.mask_values[0] if self._stored.mask else None
        return None if real is None or real.all() else real

    def _read_row(self, file: BinaryIO, entry: np.void, *, as_pixels: bool = False) -> list[Array]:
        file.seek(entry["offset"])
        dims = iter(entry["dims"].tolist())
        arrays = []
        for field in self._stored.fields:
            shape = [next(dims) for _ in range(field.rank)]
            dtype = np.dtype(np.uint8 if field.pixels else field.dtype)
            array = np.frombuffer(file.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)
            if field.pixels and not as_pixels:
                array = field.pixels.values(array).astype(field.dtype, copy=False)
            arrays.append(array)
        return arrays


def _join(arrays: list[Array], field: StoredArray, left: bool) -> Array:
    if len(arrays) == 1 or field.shared:
        return arrays[0].copy()
    if field.padding is None:
        return np.concatenate(arrays)
    shape = (len(arrays), max(array.shape[1] for array in arrays), *arrays[0].shape[2:])
    joined = np.full(shape, field.padding, field.dtype)
    for target, array in zip(joined, arrays, strict=True):
        start = len(target) - array.shape[1] if left else 0
        target[start : start + array.shape[1]] = array[0]
    return joined
