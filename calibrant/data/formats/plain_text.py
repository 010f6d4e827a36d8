"""Text files with a sample on each line, or running text."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from calibrant.config.reading import ReadOptions
from calibrant.data.formats.delimited import DelimitedTable
from calibrant.data.formats.header import COMMENT, find_text_head
from calibrant.data.formats.lines import first_lines, read_lines
from calibrant.data.formats.numbers import DecimalMarks
from calibrant.data.formats.table import MAX_ROWS, SAMPLED_ROWS, UNNAMED, Table, TableRow, spells_numbers


class TextTable(Table):
    """Blank lines are kept, for running text."""

    columns = (UNNAMED,)
    is_plain_text = is_in_input_order = True

    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(path)
        self._path, self._encoding = path, options.encoding
        first = list(islice(self._filled(), SAMPLED_ROWS))
        uncommented = [record for record in first if not record.cells[UNNAMED].startswith(COMMENT)]
        self._has_numbers = bool(uncommented) and all(spells_numbers(row.cells[UNNAMED].strip()) for row in uncommented)
        self.classify(uncommented if self._has_numbers else first)
        self._marks = DecimalMarks(self, options.decimal, self._filled)

    def read(self, columns: Sequence[str]) -> Iterator[TableRow]:
        if not self._has_numbers:
            return self._lines()
        rows = (record for record in self._filled() if not record.cells[UNNAMED].startswith(COMMENT))
        return (self._marks.settled(record, self.columns) for record in rows)

    def count_rows(self) -> int:
        return sum(1 for _ in islice(self._filled(), MAX_ROWS + 1))

    def _lines(self) -> Iterator[TableRow]:
        source = f"{self.name} line "
        for number, line in enumerate(read_lines(self._path, self._encoding), 1):
            yield TableRow(source, number, {UNNAMED: line})

    def _filled(self) -> Iterator[TableRow]:
        return (record for record in self._lines() if record.cells[UNNAMED].strip())


def open_text(path: Path, options: ReadOptions) -> Table:
    """Excel and NumPy also save tables under the name .txt."""
    head = find_text_head(path, first_lines(path, options.encoding), options) if options.windows is None else None
    return DelimitedTable(path, options, head) if head else TextTable(path, options)
