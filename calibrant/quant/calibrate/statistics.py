"""Statistics as they are stored: exact ranges in Parquet, and a sample of each variable's values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from calibrant.arrays import Array, Floats
from calibrant.quant.calibrate.sampling import SampledValues
from calibrant.quant.spec.plan import Plan
from calibrant.records import Record, Ref
from calibrant.store.documents import Document, get_table, put_table
from calibrant.store.objects import Store

_LARGEST = np.iinfo(np.int16).max


class Stream(Record):
    """Sampled positions, in one file for each shard."""

    width: int
    parts: tuple[Ref, ...]


class Statistics(Document):
    rows: int
    noisy_keys: tuple[int, ...] = ()
    """Of those rows that are noisy copies."""
    ranges: Ref
    """Parquet: each variable's lowest and highest value, by half of the rows and by channel."""
    variables: dict[int, Stream]
    patches: dict[str, Stream]
    """By Conv layer. A pointwise Conv has none: its patches are its input's sample."""
    multiplies: dict[str, float]
    """Over all rows, by the name of the plan's product."""

    @property
    def row_multiplies(self) -> float:
        return sum(self.multiplies.values()) / self.rows


@dataclass
class Range:
    """[half, channel], and the number of positions seen in each half."""

    low: Floats
    high: Floats
    count: NDArray[np.int64]

    @classmethod
    def empty(cls, channels: int) -> Range:
        unseen = np.full((2, channels), np.inf, np.float32)
        return cls(unseen, -unseen, np.zeros(2, np.int64))

    def merged(self, other: Range) -> Range:
        return Range(np.minimum(self.low, other.low), np.maximum(self.high, other.high), self.count + other.count)


def put_ranges(store: Store, names: Sequence[str], ranges: Sequence[Range]) -> Ref:
    halves = pa.list_(pa.list_(pa.float32()))
    columns = {
        "variable": pa.array(names, pa.string()),
        "low": pa.array([list(each.low) for each in ranges], halves),
        "high": pa.array([list(each.high) for each in ranges], halves),
        "count": pa.array([each.count for each in ranges], pa.list_(pa.int64())),
    }
    return put_table(store, pa.table(columns))


def get_ranges(store: Store, ref: Ref) -> list[Range]:
    return [
        Range(np.array(row["low"], np.float32), np.array(row["high"], np.float32), np.array(row["count"]))
        for row in get_table(store, ref).to_pylist()
    ]


def variable_sizes(store: Store, plan: Plan, statistics: Statistics) -> list[float]:
    """Each variable's elements, over all rows."""
    ranges = get_ranges(store, statistics.ranges)
    return [float(each.count.sum()) * variable.channels for each, variable in zip(ranges, plan.variables, strict=True)]


def _record(width: int) -> np.dtype[Any]:
    """16 bits a value, under one scale a position: half the disk of float32, and no overflow as in float16."""
    return np.dtype([("key", "<u8"), ("position", "<u4"), ("scale", "<f4"), ("values", "<i2", (width,))])


def to_records(sample: SampledValues) -> Array:
    """Positions with a value that is not finite are left out."""
    records = np.empty(len(sample.values), _record(sample.values.shape[1]))
    scale = np.maximum(np.abs(sample.values).max(1), np.float32(1e-30)) / _LARGEST
    with np.errstate(invalid="ignore"):
        np.rint(sample.values * (1 / scale)[:, None], out=records["values"], casting="unsafe")
    records["key"], records["position"], records["scale"] = sample.keys, sample.positions, scale
    finite = np.isfinite(scale)
    return records if finite.all() else records[finite]


def read_sample(store: Store, stream: Stream, about: int | None = None) -> SampledValues:
    """In an order that does not depend on how the rows were batched. With `about`, thinned to that many positions."""
    parts = [np.memmap(store.path(part), _record(stream.width), "r").view(np.ndarray) for part in stream.parts]
    records = parts[0] if len(parts) == 1 else np.concatenate(parts)
    order = np.lexsort((records["position"], records["key"]))[:: len(records) // about | 1 if about else 1]
    values = records["values"][order].astype(np.float32)
    values *= records["scale"][order, None]
    return SampledValues(records["key"][order], records["position"][order].astype(np.intp), values)


def merge_statistics(store: Store, *, shards: Sequence[Ref]) -> Ref:
    parts = [Statistics.get(store, shard) for shard in shards]
    ranges = get_ranges(store, parts[0].ranges)
    for part in parts[1:]:
        ranges = [one.merged(other) for one, other in zip(ranges, get_ranges(store, part.ranges), strict=True)]
    return Statistics(
        rows=sum(part.rows for part in parts),
        noisy_keys=tuple(sorted(key for part in parts for key in part.noisy_keys)),
        ranges=put_ranges(store, get_table(store, parts[0].ranges)["variable"].to_pylist(), ranges),
        variables=_join([part.variables for part in parts]),
        patches=_join([part.patches for part in parts]),
        multiplies={name: sum(part.multiplies[name] for part in parts) for name in parts[0].multiplies},
    ).put(store)


def _join(shards: list[dict[Any, Stream]]) -> dict[Any, Stream]:
    widths = {name: stream.width for shard in shards for name, stream in shard.items()}
    return {
        name: Stream(width=width, parts=tuple(part for shard in shards if name in shard for part in shard[name].parts))
        for name, width in sorted(widths.items())
    }
