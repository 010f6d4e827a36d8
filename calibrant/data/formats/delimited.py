"""CSV and TSV files, as programs and spreadsheets save them."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from calibrant.config.reading import ReadOptions
from calibrant.data.formats.header import COMMENT, TableHead, find_head
from calibrant.data.formats.lines import first_lines, read_lines
from calibrant.data.formats.numbers import DecimalMarks
from calibrant.data.formats.table import (
    LABEL_NAMES,
    MAX_COLUMNS,
    MAX_ROWS,
    SAMPLED_ROWS,
    Table,
    TableRow,
    find_column,
    is_nameless,
    listed,
    numbered_name,
)
from calibrant.errors import InputError

TOTALS = ("total", "totals", "grand total", "sum", "average", "mean")
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')


class DelimitedTable(Table):
    def __init__(self, path: Path, options: ReadOptions, head: TableHead | None = None) -> None:
        super().__init__(path)
        self._path, self._encoding = path, options.encoding
        self._head = head = head or find_head(path, first_lines(path, options.encoding), options)
        if len(head.names) > MAX_COLUMNS:
            raise InputError(f"{path} has more than {MAX_COLUMNS:,} columns.")
        if repeated := [name for name, count in Counter(filter(None, head.names)).items() if count > 1]:
            raise InputError(f"{path} has several columns called {listed(repeated)}. Rename all but one.")
        self.columns = tuple(name for name in head.names if not is_nameless(name))
        # `numpy.savetxt` puts spaces between a row's numbers, whatever the file is called.
        self.is_in_input_order = self.columns == (numbered_name(0),)
        # GLUE's and many other TSV files know no quoting: a quotation mark there is text, and need not be closed.
        self._bare = head.separator == "\t" and all(
            line.count("\t") == len(head.names) - 1 for line in self._body() if line.strip()
        )
        if head.titles:
            self.notes = (f"Passed over {head.titles} line{'s' * (head.titles > 1)} above the table in {path.name}.",)
        # Of a long cell, both ends tell its kind.
        first = [
            record._replace(cells={name: cell[:200] + cell[200:][-8:] for name, cell in record.cells.items()})
            for record in islice(self._records(self.columns), SAMPLED_ROWS if len(self.columns) < 1024 else 4)
        ]
        self.classify(first)
        self._numeric = numeric = [name for name in self.columns if name not in self.texts + self.media]
        self._marks = DecimalMarks(self, options.decimal, lambda: self._records(numeric))

    def read(self, columns: Sequence[str]) -> Iterator[TableRow]:
        numeric = sorted(set(columns).intersection(self._numeric))
        # Beside texts, `total` may be a class. In a column that is read as numbers it is refused anyway.
        may_sum = len(numeric) == len(columns) > 1 and not find_column(self._head.names[:1], *LABEL_NAMES)
        return (self._marks.settled(record, numeric) for record in self._records(columns, may_sum=may_sum))

    def count_rows(self) -> int:
        return sum(1 for _ in islice((row for _, row in self._rows() if any(row)), MAX_ROWS + 1))

    def _records(self, columns: Sequence[str], *, may_sum: bool = False) -> Iterator[TableRow]:
        names, source = self._head.names, f"{self.name} line "
        places = {name: at for at, name in enumerate(names)}
        totals = None
        for number, row in self._rows():
            if len(names) == 1:
                row = [self._head.separator.join(row)]
            cells = [cell.strip() for cell in row]
            # Files that were joined repeat their header.
            if not any(cells) or cells == names or (self._head.has_comments and cells[0].startswith(COMMENT)):
                continue
            if any(cells[len(names) :]):
                raise InputError(
                    f"{self._path} line {number} has {len(cells)} cells, but the header has {len(names)}. "
                    f"Put quotes around text that holds {self._head.separator!r}."
                )
            cells += [""] * (len(names) - len(cells))
            totals = number if cells[0].casefold() in TOTALS else None
            yield TableRow(source, number, {name: cells[places[name]] for name in columns})
        if may_sum and totals:
            raise InputError(f"{self._path} line {totals} sums up the rows above it, and is no sample. Delete it.")

    def _body(self) -> Iterator[str]:
        return islice(read_lines(self._path, self._encoding), self._head.lines, None)

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row, with the number of the line that it starts on."""
        start = first = self._head.lines + 1
        if self._head.separator == " ":
            yield from enumerate((re.findall(r"^# .*|\S+", line) for line in self._body()), first)
            return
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
