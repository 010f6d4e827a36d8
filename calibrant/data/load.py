"""The user's data into the store."""

import hashlib
import json
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import accumulate, islice
from pathlib import Path
from typing import BinaryIO

from calibrant.config.metrics import MetricSpec, find_metric
from calibrant.config.reading import ReadOptions
from calibrant.data.formats.candidates import with_one_passage_a_row
from calibrant.data.formats.discovery import open_files, unreadable_reported
from calibrant.data.formats.in_memory import open_objects
from calibrant.data.formats.table import CellError, Table, in_one_order, listed
from calibrant.data.prepare.companions import Companions
from calibrant.data.prepare.feeds import InputCellError, RowMaker
from calibrant.data.prepare.input_roles import InputRoles
from calibrant.data.prepare.samples import SampleReader
from calibrant.data.prepare.symbols import tag_names, text_vocabulary
from calibrant.data.prepare.text import TokenPadding
from calibrant.data.stored import StoredRows, put_index
from calibrant.data.user_code import load_function, names_function
from calibrant.data.vocabulary import Vocabulary
from calibrant.data.write import RowWriter, check_row_count
from calibrant.errors import DataError, InputError
from calibrant.graph.signature import Signature
from calibrant.records import Ref
from calibrant.store.objects import Store, file_digest


def locate_data(spec: str, *, options: ReadOptions, metric: str = "auto") -> list[Path]:
    """The files that the rows of a file, a folder or a glob come from."""
    with _reading():
        return [path for table in _open(spec, options, metric) for path in table.files]


def holds_images(data: object, *, options: ReadOptions, inputs: Collection[str], metric: str) -> bool:
    """Whether it is files of images, which can be read more than once."""
    with _reading():
        spec = _path_of(data)
        return spec is not None and any(table.images for table in islice(_open(spec, options, metric, inputs), 1))


def _open(spec: str, options: ReadOptions, metric: str, inputs: Collection[str] = ()) -> Iterator[Table]:
    return open_files(spec, options, inputs, boxes=find_metric(metric)[1].labels == "boxes")


def data_digest(
    data: object, *, model: str | None, options: ReadOptions, inputs: Collection[str] = (), metric: str = "auto"
) -> str | None:
    """A hash of every file that shapes the rows, and of its name. None for a function, or for data in memory."""
    spec = _path_of(data)
    if spec is None:
        return None
    digest, companions = hashlib.sha256(), Companions(model, options)
    with _reading():
        for table in _open(spec, options, metric, inputs):
            base = Path(table.origin).parent
            files = [(os.path.relpath(path, base), file_digest(path)) for path in table.files]
            consulted = [path and file_digest(path) for path in companions.files_for(table)]
            digest.update(json.dumps([files, consulted, table.columns, table.folders, table.notes]).encode())
    return digest.hexdigest()


def load_data(
    store: Store,
    data: object,
    *,
    signature: Signature,
    model: str | None = None,
    options: ReadOptions = ReadOptions(),  # noqa: B008 (frozen)
    metric: str = "auto",
) -> Ref:
    """Reads a path, a `module:function` or objects in memory. `model` is the address that companions lie beside."""
    roles, spec = InputRoles(signature, options.batched), find_metric(metric)[1]
    loader = _Loader(roles, Companions(model, options), options, spec)

    def write(path: Path) -> None:
        with path.open("wb") as file:
            loader.write(file, data)

    with _reading():
        return loader.describe(store, store.put_file(write, ".bin")).put(store)


@contextmanager
def _reading() -> Iterator[None]:
    try:
        with unreadable_reported():
            yield
    except InputError as error:
        raise DataError(str(error)) from error.__cause__


class _Loader:
    _writer: RowWriter
    _maker: RowMaker

    def __init__(self, roles: InputRoles, companions: Companions, options: ReadOptions, metric: MetricSpec) -> None:
        self._roles, self._companions, self._options = roles, companions, options
        self._reader = SampleReader(roles, companions, options, metric)
        self._notes: dict[str, None] = {}
        self._from_columns: set[str] = set()
        self._ranks = metric.ranks
        self._readings: dict[str, None] = {}
        self._paired = self._has_queries = self._is_text = False
        self._padding = TokenPadding()
        self._derived: tuple[str, ...] = ()

    def write(self, file: BinaryIO, data: object) -> None:
        self._writer = RowWriter(file, len(self._roles.inputs))
        if _path_of(data) is not None:
            for count in accumulate(self._reader.count_rows(table) for table in self._tables(data) if table.columns):
                check_row_count(count)
        given = 0
        for table in self._tables(data):
            if not isinstance(table.origin, Path):
                table.first_row = given
            if table.columns:
                given += self._write_table(table)
        if not self._writer.count:
            subject = os.fspath(data) if isinstance(data, str | os.PathLike) else "The data"
            if self._reader.reads_windows:
                raise InputError(f"{subject} is shorter than one window. Add text, or set reading.max_length.")
            if self._reader.notes:
                raise InputError(f"{subject} has no rows. {self._reader.notes[0]}")
            hint = " An iterator can be read only once: give a list." if isinstance(data, Iterator) else ""
            raise InputError(f"{subject} has no rows.{hint}")

    def describe(self, store: Store, content: Ref) -> StoredRows:
        roles, writer, maker, labels = self._roles, self._writer, self._maker, self._reader.labels
        inputs, label = maker.fields()
        classes, class_note = labels.classes(self._companions)
        if writer.whole_labels and not self._paired:
            labels.check_range()
        notes = [*self._notes, *self._reader.notes, class_note, self._constant_note()]
        if self._reader.reads_windows:
            notes.append("The text was read as running text, in windows of tokens (reading.windows).")
        return StoredRows(
            content=content,
            index=put_index(store, writer.index()),
            sources=store.put_bytes("\0".join(writer.sources).encode(errors="backslashreplace"), ".bin"),
            inputs=inputs,
            label=None if classes is None else label,
            classes=classes or (),
            whole_labels=writer.whole_labels and not labels.ragged,
            ragged_labels=labels.ragged if label else None,
            batched=maker.batched,
            fixed_batch=roles.fixed_batch if maker.batched else None,
            mask=None,
            pads_left=self._padding.left,
            pad_id=self._padding.pad_id,
            is_text=self._is_text,
            derived=self._derived,
            reading=" ".join([*islice(self._readings, 3), *(note for note in notes if note.startswith("Passed over"))]),
            token_ids=roles.token_ids,
            paired=self._paired,
            has_queries=self._has_queries,
            vocabulary=self._vocabulary(store) if label else None,
            features=self._reader.features,
            notes=tuple(filter(None, notes)),
        )

    def _vocabulary(self, store: Store) -> Ref | None:
        kind = self._reader.labels.ragged
        if kind == "tags":
            return Vocabulary(symbols=tag_names(self._companions, self._options)).put(store)
        return text_vocabulary(self._companions).put(store) if kind == "text" else None

    def _tables(self, data: object) -> Iterator[Table]:
        by_names = self._ranks and not self._options.text and not self._options.label
        return map(with_one_passage_a_row, self._opened(data)) if by_names else self._opened(data)

    def _opened(self, data: object) -> Iterator[Table]:
        if (spec := _path_of(data)) is not None:
            return open_files(spec, self._options, self._roles.inputs, boxes=self._reader.labels.ragged == "boxes")
        count = len(self._roles.inputs) - len(self._options.constants)
        if isinstance(data, str):
            return in_one_order(open_objects(load_function(data), data, count))
        return in_one_order(open_objects(data if callable(data) else lambda: data, "the data", count))

    def _write_table(self, table: Table) -> int:
        """Returns the number of rows that it has."""
        binding, count = self._reader.binding(table), 0
        self._notes |= dict.fromkeys(table.notes)
        self._readings[binding.describe(table)] = None
        given = {*binding.tensors, *binding.features, *self._options.constants}
        derived = tuple(name for name in (self._roles.mask, self._roles.positions) if name and name not in given)
        self._from_columns.update(binding.tensors, binding.images, binding.clips)
        for record, samples in self._reader.read(table):
            count += 1
            if not samples:
                continue
            try:
                if not self._writer.count:
                    self._padding, self._derived = self._reader.padding(table), derived
                    self._maker = RowMaker(self._roles, samples[0], self._padding)
                    self._paired, self._is_text = binding.separate, bool(binding.text)
                if derived != self._derived:
                    raise CellError("some of the rows come with their mask or positions, and others do not")
                if binding.separate != self._paired:
                    raise CellError("some of the rows are pairs of texts, and others are not")
                self._has_queries = self._ranks and len(binding.text) == 2
                query = str(record.cells[binding.text[0]]).strip() if self._has_queries else None
                rows = [self._maker.make(sample) for sample in samples]
                self._writer.add(record, rows, query, self._maker.pixels(samples[0]))
            except CellError as error:
                column = binding.column_of(error.name) if isinstance(error, InputCellError) else binding.label
                raise InputError(f"{table.where(record, column)}: {error}.") from None
        return count

    def _constant_note(self) -> str:
        """Scalars are settings, and masks and token types are often alike. Other inputs are meant to vary."""
        roles, varying = self._roles, self._writer.varying
        constant = [
            name
            for at, (name, port) in enumerate(roles.inputs.items())
            if at not in varying and name in self._from_columns and name not in roles.derivable and port.shape != ()
        ]
        if not constant or not varying:
            return ""
        return f"{listed(constant)} is the same in all rows, so ranges may not hold for other values of it."


def _path_of(data: object) -> str | None:
    if isinstance(data, os.PathLike):
        return str(os.fspath(data))
    return data if isinstance(data, str) and not names_function(data) else None
