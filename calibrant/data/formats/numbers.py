"""The numbers that a cell holds or spells."""

import json
import re
import unicodedata
from typing import Any

import numpy as np

from calibrant.arrays import Array
from calibrant.data.formats.table import CellError, is_blank, quoted

_NUMBER = re.compile(r"[+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?", re.ASCII)
_GROUPED = re.compile(r"[+-]?\d{1,3}(?:,\d{3})+\.\d+", re.ASCII)
DECIMAL_COMMA = re.compile(r"[+\u2212-]?(?:\d+|\d{1,3}(?:[.\s]\d{3})+),\d+")
THOUSANDS = re.compile(r"[+\u2212-]?[1-9]\d{0,2},\d{3}")


def parse_number(text: str) -> float | None:
    """The number that a cell spells, with a decimal point or comma. None if it is no number."""
    text = unicodedata.normalize("NFKC", text).strip().replace("\N{MINUS SIGN}", "-")
    if _NUMBER.fullmatch(text) or _GROUPED.fullmatch(text):
        return float(text.replace(",", ""))
    if THOUSANDS.fullmatch(text):
        raise CellError(f"{quoted(text)} could be a fraction or thousands; write it with a decimal point or no comma")
    if DECIMAL_COMMA.fullmatch(text):
        return float(with_decimal_point(text))
    return {"true": 1.0, "false": 0.0}.get(text.casefold())


def with_decimal_point(text: str) -> str:
    """A number that has a decimal comma, as Python spells it. Other text stays as it is."""
    return re.sub(r"[.\s]", "", text).replace(",", ".") if DECIMAL_COMMA.fullmatch(text) else text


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
    except (ValueError, RecursionError):
        problem = f"{quoted(cell)} is not a number" if isinstance(cell, str) else "its lists differ in length"
        raise CellError(problem) from None
    if array.dtype.kind not in "biuf":
        raise CellError("a value is missing or is not a number")
    return array


def _parse(text: str) -> Any:
    if (number := parse_number(text)) is not None:
        return number
    words = text.strip().removeprefix("[").removesuffix("]").split() if "," not in text else []
    return list(map(float, words)) if words and all(map(_NUMBER.fullmatch, words)) else json.loads(text)
