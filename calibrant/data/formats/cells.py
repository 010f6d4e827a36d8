"""One cell as the tensor that an input takes."""

import json
import math
import re
import unicodedata
from functools import lru_cache
from typing import Any

import numpy as np

from calibrant.arrays import Array
from calibrant.data.formats.table import CellError, is_blank, quoted
from calibrant.graph.signature import Port

Shape = tuple[int | str | None, ...]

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


def as_type(array: Array, port: Port) -> Array:
    """The array in the input's type, if no value is lost."""
    wanted = np.dtype(port.dtype)
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        # An additive attention mask is 0 and minus infinity.
        bad = ~np.isfinite(array) & ~(np.isneginf(array) & ("mask" in port.name.casefold()))
        if bad.any():
            raise CellError(f"it holds {'NaN' if np.isnan(array[bad][0]) else 'an infinity'}{_position(bad)}")
    if array.dtype == wanted:
        return array
    with np.errstate(over="ignore", invalid="ignore"):
        converted = array.astype(wanted)
    lost = converted != array if wanted.kind in "biu" else np.isfinite(converted) != np.isfinite(array)
    if lost.any():
        raise CellError(f"{array[lost][0]}{_position(lost)} does not fit {port.dtype}")
    return converted


def as_feed(array: Array, declared: Shape | None) -> Array:
    """The array in a shape that fits."""
    shape = feed_shape(array.shape, declared)
    if shape is None:
        moved = (array.shape[-1], *array.shape[-3:-1]) if array.ndim >= 3 else None
        hint = ", with the channels last" if moved and len(declared or ()) == 4 and feed_shape(moved, declared) else ""
        raise CellError(f"its shape is {list(array.shape)}{hint}")
    return array.reshape(shape)


@lru_cache(maxsize=4096)
def feed_shape(shape: tuple[int, ...], declared: Shape | None) -> tuple[int, ...] | None:
    """A row may be a whole feed, lack its batch axis, or be flattened where no size is in doubt."""
    if declared is None:
        return (1, *shape)
    candidates = [shape, *((*shape[:at], 1, *shape[at:]) for at in range(len(shape) + 1) if at < 2)]
    sizes = tuple(axis for axis in declared[1:] if isinstance(axis, int))
    if len(shape) <= 1 and math.prod(shape) == math.prod(sizes):
        candidates.append((1, *sizes)[: len(declared)])
    return next((candidate for candidate in candidates if fits(candidate, declared)), None)


def fits(shape: tuple[int, ...], declared: Shape) -> bool:
    return len(shape) == len(declared) and all(
        size == axis or not isinstance(axis, int) for size, axis in zip(shape, declared, strict=True)
    )


def _position(flags: Array) -> str:
    return f" at {[int(at) for at in np.unravel_index(flags.argmax(), flags.shape)]}" if flags.ndim else ""
