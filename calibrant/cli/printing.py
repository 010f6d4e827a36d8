"""Headings and tables for the terminal. Names from users' files are never read as markup or control codes."""

import json
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING

from calibrant.errors import printable

if TYPE_CHECKING:
    from pydantic import BaseModel

# A longer cell runs on, and does not widen its column for all rows.
WIDEST_COLUMN = 60


def print_json(facts: BaseModel, **first: str) -> None:
    # Through pydantic's text, in which an infinity is a string: JSON has no other word for it.
    print(json.dumps(first | json.loads(facts.model_dump_json())))


def say(text: str = "") -> None:
    print(printable(text))


def table(title: str, rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> None:
    """Never wraps or cuts a cell, so that names can be copied and lines can be searched. Silent without rows."""
    lines = [["" if cell is None else printable(str(cell)).replace("\n", r"\n") for cell in row] for row in rows]
    if not lines:
        return
    lines = [list(header), *lines] if header else lines
    widths = [min(max(map(len, column)), WIDEST_COLUMN) for column in zip_longest(*lines, fillvalue="")]
    say(f"\n{title}")
    for line in lines:
        print("  " + "  ".join(map(str.ljust, line, widths, strict=False)).rstrip())
