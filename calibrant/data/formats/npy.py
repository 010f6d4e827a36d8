"""Columns that are arrays: in `.npy` and `.npz` files, or in memory."""

import math
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import repeat
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from calibrant.arrays import Array
from calibrant.data.formats.table import UNNAMED, Table, TableRow, positional_name, quoted
from calibrant.errors import InputError

MAX_READ_BYTES = 1 << 30
MAX_ARRAYS = 4096
_DAMAGE = (ValueError, EOFError, OSError, TokenError, RuntimeError, zipfile.BadZipFile, zlib.error)

Opener = Callable[[], AbstractContextManager[IO[bytes]]]


class Column(NamedTuple):
    shape: tuple[int, ...]
    """Of a list, its length and its first row's shape."""
    rows: Callable[[], Iterator[Any]]
    whole: Callable[[], Any]
    is_text: bool = False
    is_image: bool = False
    is_clip: bool = False


class ArrayTable(Table):
    """Axis 0 of each column counts rows, and a column without axes is the same in all rows."""

    def __init__(self, origin: Path | str, arrays: Mapping[str, Column]) -> None:
        super().__init__(origin)
        self.arrays = arrays
        self.columns = tuple(arrays)
        self.texts = tuple(name for name, column in arrays.items() if column.is_text)
        self.images = tuple(name for name, column in arrays.items() if column.is_image)
        self.clips = tuple(name for name, column in arrays.items() if column.is_clip)
        self.has_single_values = all(len(column.shape) < 2 for column in arrays.values())
        self.may_name_classes = bool(self.texts)
        self.is_in_input_order = self.columns == tuple(map(positional_name, range(len(arrays))))
        self.may_be_one_feed = False
        """Set where the table is one of many, each of which could be a single sample."""

    def count_rows(self) -> int:
        return min((column.shape[0] for column in self.arrays.values() if column.shape), default=1)

    def read(self, columns: Sequence[str]) -> Iterator[TableRow]:
        arrays = {name: self.arrays[name] for name in columns}
        lengths = {name: column.shape[0] for name, column in arrays.items() if column.shape}
        if len(set(lengths.values())) > 1:
            counts = ", ".join(f"{quoted(name)} has {length}" for name, length in lengths.items())
            raise InputError(
                f"{self.origin}: the columns differ in their number of rows ({counts}). "
                "Axis 0 of every array must count the samples."
            )
        cells = [column.rows() if column.shape else repeat(column.whole()) for column in arrays.values()]
        source = f"{self.name} row "
        for row in range(self.first_row, self.first_row + max(lengths.values(), default=1)):
            yield TableRow(source, row, {name: next(values) for name, values in zip(arrays, cells, strict=True)})

    def read_whole(self, columns: Sequence[str]) -> Iterator[TableRow]:
        source = self.name if isinstance(self.origin, Path) else f"{self.name} row "
        yield TableRow(source, self.first_row, {name: self.arrays[name].whole() for name in columns})


def column_of(array: Array) -> Column:
    return Column(array.shape, partial(iter, array), lambda: array[()], is_text=array.dtype.kind == "U")


def open_npy(path: Path) -> ArrayTable:
    return ArrayTable(path, {UNNAMED: npy_column(path)})


def npy_column(path: Path) -> Column:
    return _stored_column(lambda: path.open("rb"), str(path))


def open_npz(path: Path) -> ArrayTable:
    with _damage_reported(str(path)), zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if name.endswith(".npy")]
        if len(members) > MAX_ARRAYS:
            raise InputError(
                f"{path} has more than {MAX_ARRAYS} arrays. Save one array for each of the model's inputs."
            )
        columns = {}
        for member in members:
            name = member.removesuffix(".npy")
            opener = partial(_open_member, path, member)
            columns[name] = _stored_column(opener, f"{path}, array {quoted(name)}", partial(archive.open, member))
    return ArrayTable(path, columns)


@contextmanager
def _open_member(path: Path, member: str) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(path) as archive, archive.open(member) as file:
        yield file


@contextmanager
def _damage_reported(where: str) -> Iterator[None]:
    try:
        yield
    except PermissionError:
        raise
    except _DAMAGE as error:
        raise InputError(f"{where} is damaged or is no NumPy file ({error}). Save it again with numpy.") from None


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    return read(file)


def _stored_column(opener: Opener, where: str, header_opener: Opener | None = None) -> Column:
    """Rows are read one at a time, compressed or not: `numpy.load` would hold the whole array."""
    with _damage_reported(where), (header_opener or opener)() as file:
        shape, fortran, dtype = _read_header(file)

    def pieces(piece: tuple[int, ...], count: int) -> Iterator[Array]:
        size = math.prod(piece) * dtype.itemsize
        if dtype.hasobject:
            raise InputError(
                f"{where} holds pickled objects, which are never loaded. Save rows of different shapes as "
                "Parquet lists, or as a folder with one file for each sample."
            )
        if size > MAX_READ_BYTES:
            raise InputError(
                f"{where} would have to be read in a piece of more than 1 GiB. "
                "Save it in C order (numpy.ascontiguousarray), with the samples along axis 0."
            )
        with _damage_reported(where), opener() as file:
            _read_header(file)
            for _ in range(count):
                content = file.read(size)
                if len(content) < size:
                    raise EOFError("it ends early")
                yield np.frombuffer(content, dtype).reshape(piece, order="F" if fortran else "C")[()]

    def whole() -> Array:
        return next(pieces(shape, 1))

    def rows() -> Iterator[Any]:
        return iter(whole()) if fortran else pieces(shape[1:], shape[0])

    return Column(shape, rows, whole, is_text=dtype.kind == "U")
