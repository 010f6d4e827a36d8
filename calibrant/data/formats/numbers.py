"""The numbers that a cell holds or spells."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from calibrant.arrays import Array
from calibrant.data.formats.table import SAMPLED_ROWS, CellError, Table, TableRow, is_blank, is_missing, quoted
from calibrant.errors import InputError

_NUMBER = re.compile(r"[+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?", re.ASCII)
_INTEGER = re.compile(r"([+-]?\d{1,19})(?:\.0*)?", re.ASCII)
_SIGN, _GAP = r"[+\u2212-]?", r"\u00a0\u202f'\u2019"
_BY_MARK = {
    name: re.compile(
        rf"{_SIGN}(?:\d*[{mark}]\d+(?:[eE][+-]?\d+)?"
        rf"|[1-9]\d{{0,2}}(?:(?:[{other}{_GAP}]\d{{3}})+(?:[{mark}]\d+)?|(?: \d{{3}})+[{mark}]\d+))"
    )
    for name, mark, other in (("point", ".", ","), ("comma", ",", "."))
}
_AMBIGUOUS = re.compile(rf"\s*{_SIGN}[1-9]\d{{0,2}}([.,])\d{{3}}\s*")


class DecimalMarks:
    """Tells whether 1.677 and 2,615 are fractions or thousands: by the rest of their column, or else of their file."""

    def __init__(self, table: Table, stated: str | None, records: Callable[[], Iterable[TableRow]]) -> None:
        self._table, self._stated, self._records = table, stated, records
        self._shown: dict[str | None, set[str]] = defaultdict(set)
        """The marks of each column, and under None of all."""

    def settled(self, record: TableRow, columns: Iterable[str]) -> TableRow:
        for column in columns:
            if found := _AMBIGUOUS.fullmatch(cell := record.cells[column]):
                marks = {self._stated} if self._stated else self._marks(column)
                if len(marks) > 1 or (not marks and found[1] == ","):
                    raise InputError(
                        f"{self._table.where(record, column)}: {quoted(cell.strip())} could be a fraction or "
                        "thousands. Name the decimal mark with --set reading.decimal=point or =comma."
                    )
                record.cells[column] = _with_point(cell, "comma" if "comma" in marks else "point")
        return record

    def _marks(self, column: str) -> set[str]:
        """The file is read ahead, once at most, until the column shows a mark."""
        while not self._shown[column] and (records := list(islice(self._ahead, SAMPLED_ROWS))):
            for name, cell in (item for record in records for item in record.cells.items()):
                if ("." in cell or "," in cell) and len(marks := _marks_of(cell.strip())) == 1:
                    self._shown[name].update(marks)
                    self._shown[None].update(marks)
        return self._shown[column] or self._shown[None]

    @cached_property
    def _ahead(self) -> Iterator[TableRow]:
        return iter(self._records())


def parse_number(text: str) -> int | float | None:
    """The number that a cell spells, with a decimal point or comma. None if it is no number."""
    text = text.strip()
    if not _NUMBER.fullmatch(text):
        if _AMBIGUOUS.fullmatch(text) and "," in text:
            raise CellError(f"{quoted(text)} could be a fraction or thousands; write it with a point or no comma")
        marks = _marks_of(text)
        text = unicodedata.normalize("NFKC", _with_point(text, marks[0]) if marks else text).replace("\u2212", "-")
        if not _NUMBER.fullmatch(text):
            return {"true": 1, "false": 0}.get(text.casefold())
    # A float holds only 53 bits of an integer.
    whole = _INTEGER.fullmatch(text)
    return int(whole[1]) if whole and -(2**63) <= int(whole[1]) < 2**63 else float(text)


def is_one_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text) or _marks_of(text))


def _marks_of(text: str) -> list[str]:
    """The decimal marks under which the text is a number that has a mark or groups."""
    return [mark for mark, pattern in _BY_MARK.items() if pattern.fullmatch(text)]


def _with_point(text: str, mark: str) -> str:
    return re.sub(rf"[\s{_GAP}{'.' if mark == 'comma' else ','}]", "", text).replace(",", ".")


def with_nan(cell: Any) -> Any:
    """A cell, or a list in it, with NaN for what is missing."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        return re.sub(r"\b(null|None|nan)\b", "NaN", cell)
    if isinstance(cell, list):
        return list(map(with_nan, cell))
    return np.nan if is_missing(cell) else cell


def as_numbers(cell: Any) -> Array:
    """A cell as an array of any numeric type. Text may spell a number, a JSON list or numbers with spaces."""
    if is_blank(cell):
        raise CellError("the cell is empty")
    try:
        if isinstance(cell, str):
            array = np.asarray(_parse(cell))
        else:
            array = np.asarray(cell)
            # Pandas keeps nested lists as arrays of arrays.
            array = np.asarray(array.tolist()) if array.dtype == object else array
    except ValueError, RecursionError:
        problem = f"{quoted(cell)} is not a number" if isinstance(cell, str) else "its lists differ in length"
        raise CellError(problem) from None
    if array.dtype.kind not in "biuf":
        raise CellError("a value is missing or is not a number")
    return array


def _parse(text: str) -> Any:
    if (number := parse_number(text)) is not None:
        return number
    words = text.strip().removeprefix("[").removesuffix("]").split() if "," not in text else []
    numbers = [np.nan if word.casefold() == "nan" else parse_number(word) for word in words]
    return numbers if words and None not in numbers else json.loads(text)
