"""Data that Python hands over, as tables: arrays, Arrow tables, data frames, and iterables of batches or samples."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Number
from pathlib import PurePath
from typing import Any

import numpy as np
import pyarrow as pa
from PIL.Image import Image

from calibrant.data.formats.arrow import arrow_in_memory
from calibrant.data.formats.npy import ArrayTable, Column, column_of
from calibrant.data.formats.table import UNNAMED, Table, is_clip, is_image_name, positional_name
from calibrant.errors import InputError


def open_objects(produce: Callable[[], Any], origin: str, input_count: int) -> Iterator[Table]:
    """What `produce` returns. Whatever the user's code raises is bad input."""
    try:
        data = produce()
        if _is_table(data, input_count):
            yield _table_of(data, origin, input_count)
            return
        if not isinstance(data, Iterable) or isinstance(data, str | bytes):
            raise InputError(
                f"{origin} gave {type(data).__name__}, which holds no samples. "
                "Give arrays, a dict of arrays, an Arrow table, a list of texts, or an iterable of those."
            )
        for item in data:
            table = _table_of(item, origin, input_count)
            if isinstance(table, ArrayTable):
                table.may_be_one_feed = True
            yield table
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Reading {origin} failed with {type(error).__name__}: {error}") from error


def _is_arrow(data: object) -> bool:
    """Arrow's tables and batches, and the data frames of pandas and Polars."""
    return hasattr(data, "__arrow_c_stream__") and hasattr(data, "columns")


def _is_table(data: Any, input_count: int) -> bool:
    """Whether this is all the data at once, and not a sequence of batches."""
    if isinstance(data, tuple) and len(data) != input_count and all(hasattr(part, "__array__") for part in data):
        return len({np.shape(part)[1:] for part in data}) > 1
    return _is_arrow(data) or isinstance(data, Mapping) or hasattr(data, "__array__") or _are_parts(data, input_count)


def _are_parts(data: Any, input_count: int) -> bool:
    """Whether a sequence is the inputs in order and then perhaps labels, as a DataLoader gives them."""
    if not isinstance(data, tuple | list) or not 0 < len(data) <= max(input_count, 2) + 1:
        return False
    if isinstance(data[0], Mapping):
        return len(data) == 2 and not isinstance(data[1], Mapping)
    if isinstance(data, tuple):
        return True
    if not all(hasattr(part, "__array__") for part in data):
        return False
    return len(data) == input_count or np.ndim(data[-1]) < np.ndim(data[0])


def _table_of(data: Any, origin: str, input_count: int) -> Table:
    if _is_arrow(data):
        return arrow_in_memory(origin, pa.table(data))
    if _are_parts(data, input_count):
        named = isinstance(data[0], Mapping)
        data = {**data[0], "label": data[1]} if named else {positional_name(at): part for at, part in enumerate(data)}
    elif not isinstance(data, Mapping) or ("array" in data and is_clip(data)):
        data = {UNNAMED: data}
    return ArrayTable(origin, {str(name): _column(cells) for name, cells in data.items()})


def _is_picture(cell: object) -> bool:
    return isinstance(cell, Image | PurePath | bytes) or is_image_name(cell)


def _column(cells: Any) -> Column:
    if is_clip(cells):
        return Column((), lambda: iter(()), lambda: cells, is_clip=True)
    if cells is None or _is_picture(cells) or isinstance(cells, str | Mapping):
        is_image = _is_picture(cells)
        return Column((), lambda: iter(()), lambda: cells, isinstance(cells, str) and not is_image, is_image)
    if not isinstance(cells, list | tuple):
        array = np.asarray(cells)
        if array.dtype.kind not in "OUT" or not array.ndim:
            return column_of(array)
        cells = array.tolist()
    first = next((cell for cell in cells if cell is not None), None)
    if is_clip(first):
        return Column((len(cells),), cells.__iter__, lambda: cells, is_clip=True)
    is_image = _is_picture(first)
    # Rows may differ in length, so the first one's shape stands for all.
    inner = () if is_image or isinstance(first, str | Number | None) else np.shape(first)
    return Column(
        (len(cells), *inner), cells.__iter__, lambda: cells, isinstance(first, str) and not is_image, is_image
    )
