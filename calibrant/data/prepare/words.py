"""Sentences that come as words, and their tags as labels of the model's tokens."""

import ast
import re
from typing import Any

from calibrant.config.metrics import AUTO, MetricSpec
from calibrant.config.reading import ReadOptions
from calibrant.data.batch import IGNORED_LABEL
from calibrant.data.formats.conll import split_tag
from calibrant.data.formats.table import (
    USUAL_TEXT_NAMES,
    WORD_NAMES,
    CellError,
    Table,
    find_column,
    is_blank,
    listed,
    quoted,
)
from calibrant.data.prepare.companions import Companions
from calibrant.data.prepare.symbols import tag_names

_STRING = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")
_NUMBERS = re.compile(r"\[[-\d\s,]*\]")


def find_words(table: Table, options: ReadOptions, *, tagged: bool) -> str | None:
    """The column with a sentence's words in each row. `tokens` may as well hold token ids."""
    if not tagged and not options.text and find_column(table.columns, *USUAL_TEXT_NAMES):
        return None
    column = find_column(table.columns, *(options.text or WORD_NAMES)) if len(options.text or ()) < 2 else None
    first = column and next(table.read([column]), None)
    if not column or not first:
        return None
    cell = first.cells[column]
    if isinstance(cell, list | tuple):
        return column if cell and isinstance(cell[0], str) else None
    return column if column in table.texts and (tagged or _is_quoted_list(str(cell))) else None


def as_words(cell: Any) -> list[str]:
    """From a list, from a text with spaces, or from a list as Python, NumPy or JSON write it in a CSV file."""
    if isinstance(cell, str):
        text = cell.strip()
        if _NUMBERS.fullmatch(text):
            return re.findall(r"-?\d+", text)
        if not _is_quoted_list(text):
            return text.split()
        try:
            return [ast.literal_eval(part) for part in _STRING.findall(text)]
        except SyntaxError, ValueError:
            raise CellError(f"{quoted(cell)} is not a list of quoted words") from None
    if not (isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) == 1):
        raise CellError("the cell is empty" if is_blank(cell) else f"{quoted(cell)} is not a list")
    if any(part is None for part in cell):
        raise CellError("its list has an empty place")
    return list(map(str, cell))


def _is_quoted_list(text: str) -> bool:
    return text.startswith(("['", '["')) and text.endswith("]")


class Tags:
    """A column's tags, checked against the model's. Their numbers mean nothing until something names them."""

    def __init__(self, table: Table, column: str, companions: Companions, options: ReadOptions, metric: MetricSpec):
        self._models = tag_names(companions, options)
        self._types = {split_tag(name)[1] for name in self._models.values()} | {""}
        self._classes = {name.upper(): number for number, name in self._models.items()}
        self._as_classes = metric.labels == "token classes"
        given = table.class_names.get(column, ()) if options.tags is None else options.tags
        self._numbered = self._models if given == "model" else dict(enumerate(given))
        self.unused = ""
        """Why they cannot be used, where nobody asked for them."""
        if metric is AUTO and not options.label and (first := next(table.read([column]), None)):
            try:
                self.align(first.cells[column], None, [], 0)
            except CellError as error:
                self.unused = f"The tags were not used: {error}."

    def align(self, cell: Any, words: int | None, starts: list[int | None], length: int) -> list[Any]:
        """A label for each of `length` tokens: a word's on its first token, if it has one."""
        tags = list(map(self._read, as_words(cell)))
        if words not in (None, len(tags)):
            raise CellError(f"it has {len(tags)} tags for {words} words")
        labels = dict(zip(starts, tags, strict=False))
        return [labels.get(at, IGNORED_LABEL) for at in range(length)]

    def _read(self, tag: str) -> str | int:
        if tag == str(IGNORED_LABEL) or (self._as_classes and tag.isdecimal() and not self._numbered):
            return int(tag)
        if not self._models:
            raise CellError("no id2label in a config.json beside the model names its tags. Set reading.classes")
        if tag.isdecimal():
            if int(tag) not in self._numbered:
                raise CellError(
                    f"nothing names the tag {tag}, and data sets number their tags differently. List the names with "
                    "--set 'reading.tags=[O, B-PER, ...]', or set reading.tags=model if they are the model's classes"
                )
            tag = self._numbered[int(tag)]
        if tag.upper() not in self._classes if self._as_classes else split_tag(tag)[1] not in self._types:
            raise CellError(
                f"the tag {quoted(tag)} is none of the model's ({listed(self._models.values())}). "
                "Rename it, or turn the metric off with --metric none"
            )
        return self._classes[tag.upper()] if self._as_classes else tag
