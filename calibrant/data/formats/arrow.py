"""Parquet and Arrow, from files or from memory."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from calibrant.data.formats.numbers import parse_number
from calibrant.data.formats.table import SAMPLED_ROWS, Table, TableRow, is_clip, is_nameless, listed
from calibrant.errors import InputError

BATCH_VALUES = 1 << 20
BUFFER_BYTES = 1 << 20

Batches = Callable[[Sequence[str]], Iterable[pa.RecordBatch]]


class ArrowTable(Table):
    def __init__(self, origin: Path | str, schema: pa.Schema, batches: Batches, count: Callable[[], int]) -> None:
        super().__init__(origin)
        self._batches, self._count = batches, count
        self.columns = tuple(name for name in schema.names if not is_nameless(name))
        if repeated := sorted({name for name in self.columns if len(schema.get_all_field_indices(name)) > 1}):
            raise InputError(f"{origin} has several columns called {listed(repeated)}. Rename all but one.")
        strings = [field.name for field in schema if _is_text(field.type)]
        if strings:
            self.classify(list(islice(self.read(strings), SAMPLED_ROWS)))
        # Beside the pictures or clips themselves, the names of their files are of no use.
        if encoded := [field.name for field in schema if _is_encoded(field.type)]:
            heard = {name for row in islice(self.read(encoded), 4) for name in encoded if is_clip(row.cells[name])}
            self.clips = tuple(name for name in encoded if name in heard)
            self.images, self.names_images = tuple(name for name in encoded if name not in heard), False
        self.class_names = _tag_names(schema)
        self.has_single_values = not any(pa.types.is_nested(field.type) for field in schema)
        self.may_name_classes = any("string" in str(field.type) for field in schema)

    def count_rows(self) -> int:
        with _damage_reported(self.origin):
            return self._count()

    def read(self, columns: Sequence[str]) -> Iterator[TableRow]:
        source, row = f"{self.name} row ", self.first_row
        with _damage_reported(self.origin):
            for batch in self._batches(columns):
                for cells in zip(*(_cells(batch.column(name)) for name in columns), strict=True):
                    yield TableRow(source, row, dict(zip(columns, cells, strict=True)))
                    row += 1


def arrow_in_memory(origin: str, table: pa.Table) -> ArrowTable:
    return ArrowTable(origin, table.schema, lambda columns: table.select(columns).to_batches(1024), table.__len__)


def open_parquet(path: Path) -> ArrowTable:
    def batches(columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        # Without a buffer size a whole row group is read at once, and that is often the whole file.
        with pq.ParquetFile(path, buffer_size=BUFFER_BYTES, pre_buffer=False) as file:
            yield from file.iter_batches(_rows_per_batch(file.metadata), columns=list(columns), use_threads=False)

    with _damage_reported(path), pq.ParquetFile(path) as file:
        schema, count = file.schema_arrow, file.metadata.num_rows
    return ArrowTable(path, schema, batches, lambda: count)


def open_arrow(path: Path) -> ArrowTable:
    """Arrow's file format (Feather), or its stream format, in which Hugging Face's datasets are saved."""

    @contextmanager
    def opened() -> Iterator[tuple[pa.Schema, Iterable[pa.RecordBatch]]]:
        with pa.OSFile(str(path)) as file:
            is_stream = file.read(6) != b"ARROW1"
            file.seek(0)
            reader = pa.ipc.open_stream(file) if is_stream else pa.ipc.open_file(file)
            yield reader.schema, reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))

    def batches(_: Sequence[str]) -> Iterator[pa.RecordBatch]:
        with opened() as (_schema, stored):
            for batch in stored:
                # Arrow trusts the offsets in a file, and would read past a damaged one's end.
                batch.validate(full=True)
                yield batch

    def count() -> int:
        with opened() as (_, stored):
            return sum(batch.num_rows for batch in stored)

    with _damage_reported(path), opened() as (schema, _):
        return ArrowTable(path, schema, batches, count)


@contextmanager
def _damage_reported(origin: Path | str) -> Iterator[None]:
    try:
        yield
    except PermissionError:
        raise InputError(f"Cannot open {origin}: Permission denied.") from None
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{origin} is damaged, or is not what its name says ({error}). Save it again.") from None


def _rows_per_batch(metadata: pq.FileMetaData) -> int:
    """Fewer rows where they are large: in values, or in bytes for pictures."""
    if not metadata.num_row_groups:
        return 1
    group = metadata.row_group(0)
    values = sum(group.column(at).num_values for at in range(group.num_columns))
    return int(min(1024, max(1, BATCH_VALUES * group.num_rows // max(1, values, group.total_byte_size // 8))))


def _tag_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Of each list of `ClassLabel`, from what Hugging Face's datasets leave in the schema."""
    names = {}
    for column in schema.names if b"huggingface" in (schema.metadata or {}) else ():
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]
            names[column] = list(map(str, (feature[0] if isinstance(feature, list) else feature["feature"])["names"]))
    return names


def _is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind))


def _is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _is_encoded(kind: pa.DataType) -> bool:
    """A file's bytes, bare or in the struct that Hugging Face's datasets use."""
    is_bytes = pa.types.is_binary(kind) or pa.types.is_large_binary(kind)
    return bool(is_bytes or (pa.types.is_struct(kind) and {"bytes", "sampling_rate"} & set(kind.names)))


def _cells(column: pa.Array) -> Iterable[Any]:
    if isinstance(column.type, pa.FixedShapeTensorType) and not column.null_count:
        return list(column.to_numpy_ndarray())
    if _is_list(column.type):
        return (_tensor(cell) for cell in column)
    cells: list[Any] = column.to_pylist()
    if not pa.types.is_decimal(column.type):
        return cells
    return [None if cell is None else parse_number(str(cell)) for cell in cells]


def _tensor(cell: pa.Scalar) -> Any:
    """Nested lists as one array, without a Python object for each number. Odd ones are left as lists."""
    values = cell.values
    if values is None:
        return None
    shape = [len(values)]
    while _is_list(values.type) and not values.null_count:
        if pa.types.is_fixed_size_list(values.type):
            lengths = {values.type.list_size}
        else:
            lengths = set(np.diff(np.from_dlpack(values.offsets)).tolist()) or {0}
        if len(lengths) > 1:
            break
        shape.append(lengths.pop())
        values = values.flatten()
    if values.null_count or not (pa.types.is_integer(values.type) or pa.types.is_floating(values.type)):
        return cell.as_py()
    # `to_numpy` would import pandas.
    return np.from_dlpack(values).reshape(shape) if math.prod(shape) else np.zeros(shape)
