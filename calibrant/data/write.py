"""Rows into the store, as they come."""

import hashlib
from array import array
from collections.abc import Mapping
from typing import BinaryIO

import numpy as np

from calibrant.arrays import Array
from calibrant.data.formats.table import MAX_ROWS, TableRow
from calibrant.data.stored import index_type
from calibrant.errors import InputError


def check_row_count(count: int) -> None:
    if count > MAX_ROWS:
        raise InputError(f"The data has more than {MAX_ROWS:,} rows. Give a sample: a few thousand are plenty.")


class RowWriter:
    """Appends rows to a file, and keeps their index and what is worth saying about them."""

    def __init__(self, file: BinaryIO, input_count: int) -> None:
        self._file, self._input_count = file, input_count
        self._numbers = array("Q")
        self._first_digests: list[bytes] = []
        self.sources: dict[str, int] = {}
        self.count = 0
        self.whole_labels = True
        self.varying: set[int] = set()
        """The positions of the inputs that are not the same in all rows."""

    def add(
        self, record: TableRow, rows: list[list[Array]], query: str | None = None, pixels: Mapping[int, Array] = {}
    ) -> None:
        """Adds a record's row, or the two rows of its pair. The rows of one query are a group.

        `pixels` are written in place of the inputs at those positions. A key is of the inputs all the same.
        """
        check_row_count(self.count + len(rows))
        source = self.sources.setdefault(record.source, len(self.sources))
        rows = [[np.asarray(part, order="C") for part in row] for row in rows]
        keys = [self._key(row[: self._input_count]) for row in rows]
        group = keys[0] if len(keys) == 1 else _short(b"".join(key.to_bytes(8) for key in sorted(keys)))
        if query is not None:
            group = keys[0] if len(keys) > 1 else _short(query.encode(errors="replace"))
        pair = self.count
        for key, row in zip(keys, rows, strict=True):
            self._numbers.extend((key, group, record.row, source, pair, self._file.tell()))
            for at, part in enumerate(row):
                self._numbers.extend(part.shape)
                self._file.write(_bytes_of(pixels.get(at, part)))
            if self.whole_labels and len(row) > self._input_count:
                self.whole_labels = bool((row[-1] == np.rint(row[-1])).all() and (abs(row[-1]) < 2**53).all())
            self.count += 1

    def index(self) -> Array:
        dimensions = len(self._numbers) // self.count - index_type(0).itemsize // 8
        return np.frombuffer(self._numbers, index_type(dimensions))

    def _key(self, inputs: list[Array]) -> int:
        digests = [hashlib.sha256(_bytes_of(part)).digest() + str(part.shape).encode() for part in inputs]
        self._first_digests = self._first_digests or digests
        self.varying.update(at for at, digest in enumerate(digests) if digest != self._first_digests[at])
        return _short(b"".join(digests))


def _bytes_of(part: Array) -> memoryview:
    return part.reshape(-1).view(np.uint8).data


def _short(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])
