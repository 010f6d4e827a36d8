"""An input that is made of one column for each of its values."""

import math
import re
from collections.abc import Sequence
from typing import Any

from calibrant.data.formats.numbers import as_numbers, with_nan
from calibrant.data.formats.table import CellError, Table, listed, numbered_name, plain_name, quoted
from calibrant.data.prepare.input_roles import describe
from calibrant.errors import InputError
from calibrant.graph.signature import Port

_ROW_NUMBER = re.compile(r"id|idx|index|level_\d|row(_?(id|no|num|number|names?))?|no\.?|#")
# These may be features too, so they are left out only where the others are as many as the model takes.
_IDENTIFIER = re.compile(r".*(_id|_ID|_Id| id| ID| Id|[a-z]Id|[a-z]ID)")


def find_features(table: Table, numbers: Sequence[str], port: Port) -> tuple[str, ...]:
    """Those of the columns of numbers that make the input. None if it is not made that way."""
    sizes = (port.shape or ())[1:]
    width = math.prod(size if isinstance(size, int) else 0 for size in sizes)
    if width < 2 or len(numbers) < 2 or not table.has_single_values:
        return ()
    values = tuple(name for name in numbers if not _ROW_NUMBER.fullmatch(plain_name(name)))
    for columns in (values, tuple(name for name in values if not _IDENTIFIER.fullmatch(name))):
        if len(columns) == width:
            return columns
    words = f" These hold words: {listed(table.texts)}." if table.texts else ""
    raise InputError(
        f"{table.origin} has {len(values)} columns of values ({listed(values)}), but the model takes {describe(port)}."
        f"{words} List the input's columns in order: --set 'reading.columns.{quoted(port.name)[1:-1]}=[FIRST, SECOND]'."
        + (" Or, if one is the label, name it with --label." if len(values) == width + 1 else "")
    )


def check_same_features(table: Table, columns: Sequence[str], first: Sequence[str]) -> None:
    """Columns with other names are not known to mean the same. Those without names have only their places."""
    if numbered_name(0) not in (columns[0], first[0]) and list(map(plain_name, columns)) != list(
        map(plain_name, first)
    ):
        raise InputError(
            f"{table.origin} has the columns {listed(columns)}, where the rows before it have {listed(first)}. "
            "Give all files the same columns, or list those to read in reading.columns."
        )


def as_feature(cell: Any, port: Port) -> Any:
    try:
        number = as_numbers(with_nan(cell) if port.imputed else cell)
        if number.ndim or math.isinf(number) or (math.isnan(number) and not port.imputed):
            raise CellError(f"it holds {quoted(cell)}")
    except CellError as error:
        raise CellError(f"{error}. The model takes one number from each column") from None
    # One float among integers would make floats of them all.
    value = number.item()
    return int(value) if value % 1 == 0 and abs(value) < 2**63 else value
