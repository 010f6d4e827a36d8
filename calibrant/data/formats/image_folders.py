"""Which image files there are, and their labels: from folders, or from a table that names them."""

import hashlib
import heapq
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from calibrant.data.formats.table import Table, TableRow, is_blank, is_image_name, quoted
from calibrant.data.formats.walk import walk
from calibrant.errors import InputError


class ImageFolder(Table):
    """Images below `folder`. Where they lie in several folders of their own, those are their classes."""

    images = ("image",)

    def __init__(self, folder: Path, names: Sequence[str], limit: int) -> None:
        super().__init__(folder)
        self._folder = folder
        chosen, self.notes = _sample(enumerate(names), limit, folder.name)
        self._names = {row: names[row] for row in sorted(chosen)}
        self.length = len(self._names)
        classes = {_class_of(name) for name in names}
        self.columns = (*self.images, "label") if len(classes) > 1 and "" not in classes else self.images

    @property
    def files(self) -> list[Path]:
        return [self._folder / name for name in self._names.values()]

    def read(self, columns: Sequence[str]) -> Iterator[TableRow]:
        for row, name in self._names.items():
            yield TableRow(name, row, {"image": self._folder / name, "label": _class_of(name)})

    def where(self, record: TableRow, column: str | None = None) -> str:
        return str(self._folder / record.source)


class NamedImages(Table):
    """A table whose cells name image files. They are given as paths that exist."""

    def __init__(self, table: Table, folder: Path, limit: int) -> None:
        super().__init__(table.origin)
        self._table, self._folder = table, folder
        self.columns, self.texts, self.images = table.columns, table.texts, table.images
        rows = table.read(table.images)
        names = ((record.row, str(record.cells[self.images[0]]).strip()) for record in rows)
        self._chosen, self.notes = _sample((item for item in names if item[1]), limit, table.name)
        self.length = len(self._chosen)

    @property
    def files(self) -> list[Path]:
        return [*self._table.files, *(record.cells[name] for record in self.read(self.images) for name in self.images)]

    def read(self, columns: Sequence[str]) -> Iterator[TableRow]:
        for record in self._table.read(list(dict.fromkeys([*columns, *self.images]))):
            unnamed = is_blank(record.cells[self.images[0]]) and not all(map(is_blank, record.cells.values()))
            if record.row in self._chosen or unnamed:
                yield record._replace(cells=record.cells | {name: self._find(record, name) for name in self.images})

    def _find(self, record: TableRow, column: str) -> Path:
        name = str(record.cells[column] or "").strip().replace("\\", "/")
        if os.path.isfile(path := self._folder / name):  # noqa: PTH113 (`Path.is_file` raises on a long name)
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
        for name in filter(is_image_name, walk(self._folder)):
            names[_file_name(name)].append(name)
        return names


def _class_of(name: str) -> str:
    """The folder of the image, less an `images` folder inside its class's."""
    folders = [folder for folder in name.split("/")[:-1] if folder.casefold() != "images"]
    return folders[-1] if folders else ""


def _file_name(name: str) -> str:
    """As Windows and macOS compare names."""
    return unicodedata.normalize("NFC", name.rpartition("/")[2]).casefold()


def _sample(names: Iterable[tuple[int, str]], limit: int, subject: str) -> tuple[set[int], tuple[str, ...]]:
    """The rows whose names have the smallest hashes: spread over all classes, and steady as files are added."""
    hashed = ((hashlib.sha256(name.encode(errors="replace")).digest(), row) for row, name in names)
    rows = [row for _, row in heapq.nsmallest(limit + 1, hashed)]
    note = f"A sample of {limit} of the images in {subject} was read (reading.image.max_images)."
    return set(rows[:limit]), (note,) if len(rows) > limit else ()
