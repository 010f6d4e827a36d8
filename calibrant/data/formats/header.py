"""Where a delimited file's table starts, and what its columns are called.

The table is as wide as most rows. Narrower rows above it are titles. Only its first row can be the header.
"""

import csv
import re
from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from calibrant.config.metrics import TRANSCRIPT_NAMES
from calibrant.config.reading import ReadOptions
from calibrant.data.formats.lines import MAX_LINE
from calibrant.data.formats.numbers import is_one_number
from calibrant.data.formats.table import (
    LABEL_NAMES,
    TEXT_NAMES,
    USUAL_TEXT_NAMES,
    holds_words,
    is_clip,
    is_image_name,
    is_missing,
    listed,
    numbered_name,
    plain_name,
    spells_numbers,
)
from calibrant.errors import InputError

SEPARATORS = "\t;|,"
COMMENT = "# "
MAX_NAME_WORDS = 3
MIN_NUMBERED = 3
MAX_TITLES = 4
"""Or as many as the table's first rows."""


class TableHead(NamedTuple):
    separator: str
    names: list[str]
    lines: int
    """How many lines come before the first row."""
    titles: int = 0
    has_comments: bool = False


class _Row(NamedTuple):
    cells: list[str]
    start: int
    """How many lines come before it."""
    stop: int

    @property
    def extent(self) -> int:
        return max(at for at, cell in enumerate(self.cells) if cell) + 1

    @property
    def is_comment(self) -> bool:
        return self.cells[0].startswith(COMMENT) and not any(map(spells_numbers, self.cells[1:]))


def find_head(path: Path, lines: list[str], options: ReadOptions, separators: str = SEPARATORS) -> TableHead:
    readings = {separator: _rows(lines, separator) for separator in separators}
    separator = max(readings, key=lambda separator: _regularity(readings[separator], separator, options))
    if not _regularity(rows := readings[separator], separator, options):
        separator = "\t" if ".tsv" in path.name.casefold() else ","
        rows = [row._replace(cells=[separator.join(filter(None, row.cells))]) for row in _rows(lines, separator)]
    if not rows:
        return TableHead(separator, [], len(lines))
    titles = _count_titles(rows, options)
    first, body = rows[titles], rows[titles + 1 :]
    columns = [[row.cells[at] for row in body if at < len(row.cells)] for at in range(len(first.cells))]
    # Among texts, a line that starts with # is one of them.
    has_comments = not any(map(holds_words, columns))
    # `numpy.savetxt` writes its header as a comment.
    above = rows[titles - 1]
    if titles and above.is_comment and len(above.cells) == len(first.cells) and all(map(spells_numbers, first.cells)):
        return TableHead(
            separator, [above.cells[0].removeprefix(COMMENT), *above.cells[1:]], above.stop, titles - 1, True
        )
    is_header = _is_header(first.cells, columns, options) if options.header is None else options.header
    if is_header is None:
        raise InputError(
            f"{path} line {first.start + 1} could be the header or the first row: {listed(first.cells)}. "
            "Say which with --set reading.header=true or --set reading.header=false."
        )
    if is_header:
        return TableHead(separator, first.cells, first.stop, titles, has_comments)
    width = max(row.extent for row in rows[titles:]) if len(first.cells) > 1 else 1
    return TableHead(separator, list(map(numbered_name, range(width))), first.start, titles, has_comments)


def find_text_head(path: Path, lines: list[str], options: ReadOptions) -> TableHead | None:
    """None unless a .txt file is a table: as rows of numbers, by its tabs, or by a header of usual names."""
    tabbed = _rows(lines, "\t")
    if not (rows := [row for row in tabbed if not row.is_comment]):
        return None
    texts = [" ".join(row.cells) for row in rows]
    numeric = [spells_numbers(text.replace(";", " ")) and "[" not in text for text in texts]
    if all(numeric[1:] or numeric):
        is_split = any(";" in text or ("," in text and not is_one_number(text)) for text in texts)
        is_split |= "," in texts[-1] and "," in tabbed[0].cells[0] and not is_one_number(tabbed[0].cells[0])
        head = find_head(
            path, lines, options.model_copy(update={"header": not numeric[0]}), "\t;, " if is_split else "\t "
        )
        # Without names, numbers with spaces between them are one cell, and so may be of any length.
        return head if is_split or head.names[0] != numbered_name(0) else None
    # Prose may be indented with tabs, but has none within its lines.
    if 2 * sum(len(list(filter(None, row.cells))) > 1 for row in rows) > len(rows) > 1:
        return find_head(path, lines, options, "\t") if _regularity(tabbed, "\t", options) else None
    has_header = plain_name(texts[0]) in TEXT_NAMES or any(
        _has_usual_names(texts[0].replace('"', "").split(separator), options) for separator in SEPARATORS
    )
    return find_head(path, lines, options) if (has_header if options.header is None else options.header) else None


def named_columns(options: ReadOptions) -> set[str]:
    """The plain names of the label's column, and of those that the job names."""
    mapped = [name for names in options.columns.values() for name in names]
    return {plain_name(name) for name in (*LABEL_NAMES, options.label, *(options.text or ()), *mapped) if name}


def _rows(lines: list[str], separator: str) -> list[_Row]:
    """Those that are not blank."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    if separator == " ":
        split = [(at + 1, re.findall(r"^# +\S+|\S+", line)) for at, line in enumerate(lines)]
    elif separator == "\t" and len({line.count("\t") for line in lines if line.strip()}) == 1:
        # In a TSV file a quotation mark need not be closed.
        split = [(at + 1, [cell.strip().strip('"') for cell in line.split("\t")]) for at, line in enumerate(lines)]
    else:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        split = [(reader.line_num, cells) for cells in reader]
    starts = [0, *(stop for stop, _ in split)]
    rows = (
        _Row([" ".join(cell.split()) for cell in cells], start, stop)
        for start, (stop, cells) in zip(starts, split, strict=False)
    )
    return [row for row in rows if any(row.cells)]


def _regularity(rows: list[_Row], separator: str, options: ReadOptions) -> int:
    """How many rows a separator splits alike. 0 if they are better read as one column."""
    rows = [row for row in rows if not row.is_comment]
    if not (wide := [row for row in rows if len(row.cells) > 1]):
        return 0
    if _has_usual_names(wide[0].cells, options):
        return len(rows) + 1
    width, count = max(Counter(len(row.cells) for row in wide).items(), key=lambda item: item[::-1])
    titles = next(at for at, row in enumerate(rows) if len(row.cells) >= width)
    is_one_column = titles > 0 and plain_name(" ".join(rows[titles - 1].cells)) in TEXT_NAMES
    # Under one name, 1,5 is a number and not two.
    is_one_column |= titles == 1 and all(is_one_number(separator.join(row.cells)) for row in rows[1:])
    is_table = 2 * count > len(rows) - titles and titles <= max(count, MAX_TITLES) and count >= min(2, len(rows))
    return count if is_table and not is_one_column else 0


def _count_titles(rows: list[_Row], options: ReadOptions) -> int:
    if all(len(row.cells) == 1 for row in rows):
        # With one column, only a usual name or a number below it shows a title.
        names = [at for at, row in enumerate(rows[:3]) if plain_name(row.cells[0]) in TEXT_NAMES]
        comments = next((at for at, row in enumerate(rows) if not row.is_comment), 0)
        return names[0] if names else comments if spells_numbers(rows[comments].cells[0]) else 0
    width = max(Counter(row.extent for row in rows[len(rows) // 2 :]).items(), key=lambda item: item[::-1])[0]
    for at, row in enumerate(rows[:-1]):
        filled = list(filter(None, row.cells))
        # A spreadsheet pads a title with empty cells.
        is_padded = row.extent < width and 2 * len(filled) <= width and not all(map(spells_numbers, filled))
        is_title = row.is_comment or is_padded or (len(row.cells) < width and not all(map(spells_numbers, filled)))
        if _has_usual_names(row.cells, options) or not (is_title or _has_usual_names(rows[at + 1].cells, options)):
            return at
    return len(rows) - 1


def _has_usual_names(cells: list[str], options: ReadOptions) -> bool:
    """One such name may be a class, as `question` is. Two are a header."""
    return len((named_columns(options) | USUAL_TEXT_NAMES).intersection(map(plain_name, cells))) > 1


def _is_header(cells: list[str], columns: list[list[str]], options: ReadOptions) -> bool | None:
    """By how the first row differs from the columns below it. None where nothing tells."""
    filled = [(cell, column) for cell, column in zip(cells, columns, strict=True) if cell]
    if any(map(_names_file, cells)):
        return False
    if _has_usual_names(cells, options) or any(_heads_values(cell, column) for cell, column in filled):
        return True
    # pandas calls columns 0, 1, 2 where they have no names.
    if [cell for cell, _ in filled] == [str(at) for at in range(len(filled))]:
        could_be_data = all(cell.lstrip("-").isdecimal() for _, column in filled for cell in column)
        return None if could_be_data and len(filled) == len(cells) < 4 else True
    if _may_number_columns(cells, columns):
        return None
    # A class comes again. So does the header, in files that were joined.
    if any(cell in column for cell, column in filled) and not all(cell in column for cell, column in filled):
        return False
    usual = named_columns(options).union(TEXT_NAMES, TRANSCRIPT_NAMES)
    if any(plain_name(cell) in usual for cell in cells):
        return True
    if not cells[0] and holds_words(cells) and all(map(str.isdecimal, columns[0])):
        return True  # It has no name for its index.
    if any(spells_numbers(cell) or len(cell.split()) > MAX_NAME_WORDS or cell[-1] in ".!" for cell, _ in filled):
        return False
    for cell, column in filled:
        is_name = " " not in cell or plain_name(cell).rpartition("_")[2] in usual
        if is_name and 10 * sum(len(other.split()) <= len(cell.split()) for other in column) <= len(column):
            return True  # A name stands above sentences.
    if " " not in "".join(cells) and any(4 * len(set(column)) <= len(column) for _, column in filled):
        return True  # Or above a few classes, none of which it is.
    return None


def _may_number_columns(cells: list[str], columns: list[list[str]]) -> bool:
    """Years and wavelengths are names too. They rise, as no other row does, and are unlike the values below them."""
    if len(cells) < MIN_NUMBERED or not (rows := [cells, *zip(*columns, strict=False)])[MIN_NUMBERED:]:
        return False
    try:
        first, *others = ([float(cell.replace(",", ".")) for cell in row] for row in rows)
    except ValueError:
        return False
    rises = [all(left < right for left, right in pairwise(row)) for row in (first, *others)]
    is_apart = (not min(below) <= cell <= max(below) for cell, *below in zip(first, *others, strict=True))
    return rises[0] and not any(rises[1:]) and all(is_apart)


def _heads_values(cell: str, column: list[str]) -> bool:
    """Whether a word stands above numbers, or above the names of files."""
    has_numbers = any(map(spells_numbers, column)) and not holds_words(column)
    return (has_numbers or any(map(_names_file, column[:1]))) and not (spells_numbers(cell) or is_missing(cell))


def _names_file(cell: str) -> bool:
    return is_image_name(cell) or is_clip(cell)
