"""A dataset in the store: one file of rows, back to back, and an index that selects from it."""

from pathlib import Path

import numpy as np
from pydantic import Field

from calibrant.arrays import Array
from calibrant.config.metrics import RaggedLabels
from calibrant.data.generation.spec import Generation
from calibrant.records import Record, Ref
from calibrant.store.documents import Document
from calibrant.store.objects import Store


class PixelScale(Record):
    """How 8-bit pixels become the values that a model takes."""

    divisor: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    channel_axis: int
    """Counted from the end."""

    def values(self, pixels: Array) -> Array:
        values = pixels.astype(np.float32, order="C")
        values /= np.float32(self.divisor)
        values -= np.array(self.mean, np.float32).reshape(-1, *[1] * (-1 - self.channel_axis))
        values /= np.array(self.std, np.float32).reshape(-1, *[1] * (-1 - self.channel_axis))
        return values


class StoredArray(Record):
    """One array of every row. Rows are stored as whole feeds, so a batch axis is there with length 1."""

    name: str
    dtype: str
    rank: int
    padding: int | float | None = None
    """What axis 1 is padded with, if it runs along the tokens."""
    shared: bool = False
    """Fed once for the whole batch."""
    pixels: PixelScale | None = None
    """If it is stored as 8-bit pixels, which take a quarter of the space."""


class StoredRows(Document):
    content: Ref
    index: Ref
    sources: Ref
    """How each file's rows are named in messages, separated by NUL."""
    inputs: tuple[StoredArray, ...]
    label: StoredArray | None
    classes: tuple[int, ...]
    """Where labels were names: the class of each stored label."""
    whole_labels: bool
    """Numbers are stored as float64. This says that all are whole."""
    ragged_labels: RaggedLabels | None = None
    """What the labels are, if each is stored as the bytes of its JSON."""
    batched: bool
    fixed_batch: int | None
    mask: str | None
    """The input that marks padding, if nothing reads what stands or comes out there."""
    mask_values: tuple[float, float] = (1, 0)
    """Its value at a real token, and at padding."""
    pads_left: bool = False
    pad_id: int | None = None
    is_text: bool = False
    derived: tuple[str, ...] = ()
    """The inputs that were made in reading."""
    given: Ref | None = None
    """All rows with the padding that they came with, if they had any."""
    token_ids: str | None
    paired: bool
    has_queries: bool = False
    """Whether a group is a query's rows. Where the query is a row of its own, the group has its key."""
    vocabulary: Ref | None = None
    features: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """The columns of each input that has one for each of its values."""
    reading: str = ""
    """Which columns were read as what, and what was passed over."""
    notes: tuple[str, ...]
    generation: Generation | None = None
    """How the model generates from each row, if it does."""

    @property
    def fields(self) -> tuple[StoredArray, ...]:
        return (*self.inputs, self.label) if self.label else self.inputs


def index_type(dimensions: int) -> np.dtype[np.void]:
    """`group` decides a row's split: its key, its pair's or its query's. `dims` are its fields' shapes in a line."""
    numbers = [(name, "<i8") for name in ("row", "source", "pair", "offset")]
    return np.dtype([("key", "<u8"), ("group", "<u8"), *numbers, ("dims", "<i8", (dimensions,))])


def put_index(store: Store, index: Array) -> Ref:
    def write(path: Path) -> None:
        with path.open("wb") as file:
            np.save(file, index)

    return store.put_file(write, ".npy")


def get_index(store: Store, rows: StoredRows) -> Array:
    index: Array = np.load(store.path(rows.index))
    return index


def content_keys(index: Array) -> Array:
    """Each row's key, or the sum of its pair's."""
    _, pairs = np.unique(index["pair"], return_inverse=True)
    sums = np.zeros(len(index), np.uint64)
    np.add.at(sums, pairs, index["key"])
    return sums[pairs]


def first_groups(index: Array, limit: int) -> Array:
    """About `limit` rows, always the same ones: those with the smallest keys. No pair or query is parted."""
    ordered = index[np.lexsort((index["pair"], index["group"]))]
    if 0 < limit < len(ordered) and ordered["pair"][limit - 1] == ordered["pair"][limit]:
        limit += 1
    if 0 < limit < len(ordered):
        last = ordered["group"] == ordered["group"][limit - 1]
        # Any other group is repeats of one row or pair.
        if len(np.unique(content_keys(ordered[last]))) > 1:
            limit = int(np.flatnonzero(last)[-1]) + 1
    return ordered[:limit]
