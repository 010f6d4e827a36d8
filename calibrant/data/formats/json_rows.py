"""JSON Lines, and JSON lists of rows."""

import json
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from calibrant.data.formats.lines import MAX_LINE, read_lines
from calibrant.data.formats.table import MAX_COLUMNS, MAX_ROWS, SAMPLED_ROWS, UNNAMED, Table, TableRow, is_nameless
from calibrant.errors import InputError


class JsonLinesTable(Table):
    """The first rows' keys are the columns. A row that is no object is one unnamed cell."""

    def __init__(self, path: Path, encoding: str) -> None:
        super().__init__(path)
        self._path, self._encoding = path, encoding
        names: dict[str, None] = {}
        first = []
        for record in islice(self._records(), SAMPLED_ROWS):
            names |= dict.fromkeys(record.cells)
            first.append(record._replace(cells={key: cell for key, cell in record.cells.items() if type(cell) is str}))
        if len(names) > MAX_COLUMNS:
            raise InputError(f"{path} has more than {MAX_COLUMNS:,} columns.")
        self.columns = tuple(name for name in names if not is_nameless(name))
        self.classify(first)

    def read(self, columns: Sequence[str]) -> Iterator[TableRow]:
        absent = dict.fromkeys(columns)
        return (record._replace(cells=absent | record.cells) for record in self._records())

    def count_rows(self) -> int:
        return sum(1 for _ in islice(filter(str.strip, read_lines(self._path, self._encoding)), MAX_ROWS + 1))

    def _values(self) -> Iterator[tuple[str, int, Any]]:
        source = f"{self.name} line "
        for number, line in enumerate(read_lines(self._path, self._encoding), 1):
            if line.strip():
                yield source, number, self._parse(line.rstrip(), number)

    def _records(self) -> Iterator[TableRow]:
        for source, number, value in self._values():
            if value != {}:
                yield TableRow(source, number, value if isinstance(value, dict) else {UNNAMED: value})

    def _parse(self, text: str, line: int) -> Any:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            place, problem = f"line {line + error.lineno - 1}, character {error.colno}", error.msg
        except RecursionError, ValueError:
            place, problem = f"line {line}", "it nests too deeply, or has a number that is too long"
        raise InputError(
            f"{self._path} {place} is not JSON ({problem}). Write one object on each line, or a .json list of them."
        )


class JsonListTable(JsonLinesTable):
    """One list of rows, which cannot be streamed."""

    def count_rows(self) -> int:
        return sum(1 for _ in self._values())

    def _values(self) -> Iterator[tuple[str, int, Any]]:
        lines, size = [], 0
        for line in read_lines(self._path, self._encoding):
            lines.append(line)
            if (size := size + len(line)) > MAX_LINE:
                raise InputError(f"{self._path} is too large for one JSON list. Write one object on each line.")
        for row, value in enumerate(self._parse("".join(lines), 1)):
            yield f"{self.name} row ", row, value


def open_json(path: Path, encoding: str) -> JsonLinesTable:
    """Hugging Face's datasets and pandas also write JSON Lines under the name .json."""
    first = next(filter(None, map(str.strip, read_lines(path, encoding))), "")
    return (JsonListTable if first.startswith("[") else JsonLinesTable)(path, encoding)
