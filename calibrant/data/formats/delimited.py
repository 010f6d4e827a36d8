"""CSV and TSV files, as programs and spreadsheets save them."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from calibrant.config.metrics import TRANSCRIPT_NAMES
from calibrant.config.reading import ReadOptions
from calibrant.data.formats.lines import MAX_COLUMNS, MAX_LINE, read_lines
from calibrant.data.formats.numbers import DECIMAL_COMMA, THOUSANDS, with_decimal_point
from calibrant.data.formats.table import (
    LABEL_NAMES,
    SAMPLED_ROWS,
    USUAL_TEXT_NAMES,
    Table,
    TableRow,
    listed,
    plain_name,
    spells_numbers,
)
from calibrant.errors import InputError

SEPARATORS = "\t;,|"
HEAD_LINES = 64
HEAD_CHARACTERS = 1 << 22
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')


class Head(NamedTuple):
    separator: str
    names: list[str]
    lines: int
    """How many lines come before the first row."""


class DelimitedTable(Table):
    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(path)
        self._path, self._encoding = path, options.encoding
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
        self._head = head = _find_head(self._first_lines(), _expected_names(options), ".tsv" in path.name.casefold())
        if len(head.names) > MAX_COLUMNS:
            raise InputError(f"{path} has more than {MAX_COLUMNS:,} columns.")
        if repeated := [name for name, count in Counter(filter(None, head.names)).items() if count > 1]:
            raise InputError(f"{path} has several columns called {listed(repeated)}. Rename all but one.")
        self.columns = tuple(filter(None, head.names))
        # GLUE's and many other TSV files know no quoting: a quotation mark there is text, and need not be closed.
        self._bare = head.separator == "\t" and all(
            line.count("\t") == len(head.names) - 1 for line in self._body() if line.strip()
        )
        self._comma_columns: tuple[str, ...] = ()
        # Of a long cell, both ends tell its kind.
        first = [
            record._replace(cells={name: cell[:200] + cell[200:][-8:] for name, cell in record.cells.items()})
            for record in islice(self.read(self.columns), SAMPLED_ROWS if len(self.columns) < 1024 else 4)
        ]
        self.classify(first)
        # One 4,75 shows that the file's 2,615 is a fraction too.
        numeric = tuple(name for name in self.columns if name not in self.texts)
        cells = (record.cells[name] for record in first for name in numeric)
        if any(DECIMAL_COMMA.fullmatch(cell) and not THOUSANDS.fullmatch(cell) for cell in cells):
            self._comma_columns = numeric

    def read(self, columns: Sequence[str]) -> Iterator[TableRow]:
        names, source = self._head.names, f"{self.name} line "
        places = {name: at for at, name in enumerate(names)}
        for number, row in self._rows():
            if len(names) == 1:
                row = [self._head.separator.join(row)]
            cells = [cell.strip() for cell in row]
            # Files that were joined repeat their header.
            if not any(cells) or cells == names:
                continue
            if any(cells[len(names) :]):
                raise InputError(
                    f"{self._path} line {number} has {len(cells)} cells, but the header has {len(names)}. "
                    f"Put quotes around text that holds {self._head.separator!r}."
                )
            cells += [""] * (len(names) - len(cells))
            for name in self._comma_columns:
                cells[places[name]] = with_decimal_point(cells[places[name]])
            yield TableRow(source, number, {name: cells[places[name]] for name in columns})

    def _first_lines(self) -> list[str]:
        lines, size = [], 0
        for line in islice(read_lines(self._path, self._encoding), HEAD_LINES):
            lines.append(line)
            if (size := size + len(line)) > HEAD_CHARACTERS:
                break
        return lines

    def _body(self) -> Iterator[str]:
        return islice(read_lines(self._path, self._encoding), self._head.lines, None)

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row, with the number of the line that it starts on."""
        start = first = self._head.lines + 1
        if self._bare:
            for number, line in enumerate(self._body(), first):
                yield number, [_unquoted(cell.strip()) for cell in line.split("\t")]
            return
        # Spaces belong to a text that is joined again from its pieces.
        spaced = len(self._head.names) > 1
        reader = csv.reader(self._body(), delimiter=self._head.separator, skipinitialspace=spaced, strict=True)
        try:
            for row in reader:
                yield start, row
                start = first + reader.line_num
        except csv.Error as error:
            raise InputError(
                f"{self._path} line {start} cannot be read ({error}). "
                "Close each quoted cell, and double the quotation marks inside it."
            ) from None


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell


def _expected_names(options: ReadOptions) -> set[str]:
    given = [options.label or "", *(options.text or ()), *options.columns.values()]
    return {plain_name(name) for name in (*LABEL_NAMES, *USUAL_TEXT_NAMES, *TRANSCRIPT_NAMES, *given) if name}


def _find_head(lines: list[str], expected: set[str], is_tsv: bool) -> Head:
    """The header is the first row with an expected name, or else the first that is as wide as most rows."""
    usual = "\t" if is_tsv else ","
    readings = [list(_heads(lines, separator)) for separator in dict.fromkeys(usual + SEPARATORS)]
    named = [head for rows in readings for head in rows if not expected.isdisjoint(map(plain_name, head.names))]
    if named:
        # A title may be such a name too, but a header is wider.
        return max(named, key=lambda head: (len(list(filter(None, head.names))), -head.lines))
    regular = [rows for rows in map(_regular_rows, readings) if rows]
    if not regular:
        return readings[0][0]._replace(names=readings[0][0].names[:1]) if readings[0] else Head(usual, [], len(lines))
    rows = max(regular, key=lambda rows: (len(rows), -SEPARATORS.index(rows[0].separator)))
    # A spreadsheet pads a title with empty cells.
    head = next((row for row in rows if any(row.names[1:])), rows[0])
    # pandas calls columns 0, 1, 2 where they have no names.
    counts = [name for name in head.names if name] == [str(at) for at in range(len(list(filter(None, head.names))))]
    if counts or not any(map(spells_numbers, head.names)):
        return head
    return Head(head.separator, [f"column {at + 1}" for at in range(len(head.names))], head.lines - 1)


def _heads(lines: Iterable[str], separator: str) -> Iterator[Head]:
    """Each row that is not blank, as if it were the header."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    for row in reader:
        if any(names := [" ".join(cell.split()) for cell in row]):
            yield Head(separator, names, reader.line_num)


def _regular_rows(rows: list[Head]) -> list[Head]:
    """The rows of the most common width, if that is more than one cell and most rows have it."""
    width = max(Counter(len(row.names) for row in rows).items(), key=lambda item: item[::-1], default=(0, 0))[0]
    regular = [row for row in rows if len(row.names) == width]
    return regular if width > 1 and 2 * len(regular) > len(rows) else []
