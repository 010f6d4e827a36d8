"""Which images or clips there are, and their labels: from folders, or from a table that names them."""

import hashlib
import heapq
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from calibrant.config.reading import ReadOptions
from calibrant.data.formats.folder_columns import folder_classes
from calibrant.data.formats.table import Table, TableRow, is_blank, is_clip, quoted
from calibrant.data.formats.walk import walk
from calibrant.errors import InputError


class MediaFolder(Table):
    """Images or clips below `folder`. Where they lie in several folders of their own, those are their classes."""

    def __init__(self, folder: Path, names: Sequence[str], options: ReadOptions, *, has_classes: bool = True) -> None:
        super().__init__(folder)
        self._folder = folder
        self.images, self.clips = ((), ("audio",)) if is_clip(names[0]) else (("image",), ())
        chosen, self.notes = _sample(enumerate(names), self, options)
        self._names = {row: names[row] for row in sorted(chosen)}
        self.length = len(self._names)
        self._classes, notes = folder_classes(names if has_classes else ())
        self.notes += notes
        self.columns = (*self.media, "label") if self._classes else self.media

    @property
    def files(self) -> list[Path]:
        return [self._folder / name for name in self._names.values()]

    def read(self, columns: Sequence[str]) -> Iterator[TableRow]:
        for row, name in self._names.items():
            yield TableRow(name, row, {self.media[0]: self._folder / name, "label": self._classes.get(name)})

    def where(self, record: TableRow, column: str | None = None) -> str:
        return str(self._folder / record.source)


class MediaTable(Table):
    """A sample of a table that names images or clips, or holds clips. Names are given as paths that exist."""

    def __init__(self, table: Table, folder: Path, options: ReadOptions) -> None:
        super().__init__(table.origin)
        self._table, self._folder = table, folder
        self.columns, self.texts, self.images = table.columns, table.texts, table.images
        self.clips = table.clips
        names = ((record.row, _name_in(record, self.media[0])) for record in table.read(table.media))
        self._chosen, self.notes = _sample((item for item in names if item[1]), self, options)
        self.length, self.notes = len(self._chosen), table.notes + self.notes

    @property
    def files(self) -> list[Path]:
        cells = (record.cells[name] for record in self.read(self.media) for name in self.media)
        return [*self._table.files, *(cell for cell in cells if isinstance(cell, Path))]

    def read(self, columns: Sequence[str]) -> Iterator[TableRow]:
        for record in self._table.read(list(dict.fromkeys([*columns, *self.media]))):
            unnamed = is_blank(record.cells[self.media[0]]) and not all(map(is_blank, record.cells.values()))
            if record.row in self._chosen or unnamed:
                yield record._replace(cells=record.cells | {name: self._find(record, name) for name in self.media})

    def _find(self, record: TableRow, column: str) -> Any:
        if _is_embedded(record.cells[column]):
            return record.cells[column]
        name = _name_in(record, column).replace("\\", "/")
        if (path := self._folder / name).is_file():
            return path
        found = self._by_name.get(_file_name(name), [])
        found = [other for other in found if f"/{other}".endswith(f"/{name}")] or found
        if len(found) == 1:
            return self._folder / found[0]
        problem = f"could be {found[0]} or {found[1]}" if found else f"is no file in or below {self._folder}"
        raise InputError(f"{self.where(record, column)}: {quoted(name)} {problem}. Give its path from the table.")

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        names = defaultdict(list)
        for name in walk(self._folder):
            names[_file_name(name)].append(name)
        return names


def _is_embedded(cell: Any) -> bool:
    if isinstance(cell, Mapping):
        return cell.get("bytes") is not None or cell.get("array") is not None
    return isinstance(cell, bytes)


def _name_in(record: TableRow, column: str) -> str:
    """What is in the table itself goes by its row."""
    cell = record.cells[column]
    if _is_embedded(cell):
        return str(record.row)
    return str((cell.get("path") if isinstance(cell, Mapping) else cell) or "").strip()


def _file_name(name: str) -> str:
    """As Windows and macOS compare names."""
    return unicodedata.normalize("NFC", name.rpartition("/")[2]).casefold()


def _sample(names: Iterable[tuple[int, str]], table: Table, options: ReadOptions) -> tuple[set[int], tuple[str, ...]]:
    """The rows whose names have the smallest hashes: spread over all classes, and steady as files are added."""
    kind, setting, limit = (
        ("clips", "audio.max_clips", options.audio.max_clips)
        if table.clips
        else ("images", "image.max_images", options.image.max_images)
    )
    hashed = ((hashlib.sha256(name.encode(errors="replace")).digest(), row) for row, name in names)
    rows = [row for _, row in heapq.nsmallest(limit + 1, hashed)]
    note = f"A sample of {limit} of the {kind} in {table.name} was read (reading.{setting})."
    return set(rows[:limit]), (note,) if len(rows) > limit else ()
