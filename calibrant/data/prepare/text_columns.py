"""Which columns hold the text, and whether two of them are one input or two."""

import re
from collections.abc import Sequence
from itertools import islice, product

from calibrant.config.metrics import MetricSpec
from calibrant.config.reading import ReadOptions
from calibrant.data.formats.table import (
    PAIR_NAMES,
    SAMPLED_ROWS,
    TEXT_NAMES,
    Table,
    find_column,
    listed,
    plain_name,
    require_column,
)
from calibrant.data.prepare.input_roles import InputRoles
from calibrant.errors import InputError

_ABOUT_THE_ROW = re.compile(r"(.*_)?(id|idx|index|guid|uuid|url)|labels?_.*")
_SEARCHES = product(("query", "question"), ("passage", "document", "doc", "text", "context", "answer", "positive"))
_PAIRS = (*PAIR_NAMES, *_SEARCHES)
_NAME_THEM = "Name one with --set reading.text=COLUMN, or a pair with --set 'reading.text=[FIRST, SECOND]'."


def find_text(table: Table, free: Sequence[str], options: ReadOptions) -> tuple[str, ...]:
    """One or two of the `free` columns, or none if there is no text. Where other prose would be left, it asks."""
    if options.text:
        return tuple(require_column(table, name, "reading.text") for name in options.text)
    texts = [name for name in free if name in table.texts]
    if pair := _known_pair(texts):
        return pair
    texts = [name for name in texts if not _ABOUT_THE_ROW.fullmatch(plain_name(name))] or texts
    if not texts:
        return ()
    others = [name for name in free if name not in table.images and not _ABOUT_THE_ROW.fullmatch(plain_name(name))]
    prose = _prose_columns(table, others) if len(others) > 1 else []
    if lists := [name for name in prose if name not in texts]:
        raise InputError(
            f"{table.origin} has lists of texts in {listed(lists)}. Write one text or one pair in each row, "
            "give --metric mrr for queries with passages, or name one column with --set reading.text=COLUMN."
        )
    named = find_column(texts, *TEXT_NAMES)
    if named and not (options.pairs and len(texts) == 2):
        texts = [name for name in texts if name == named or name in prose]
    # Beside a column called `text`, other prose may be its partner or a remark on it.
    if len(texts) > 2 or (named and len(texts) == 2 and not options.pairs):
        raise InputError(f"{table.origin} has several columns of text: {listed(texts)}. {_NAME_THEM}")
    return tuple(texts)


def are_separate(
    table: Table, columns: Sequence[str], roles: InputRoles, options: ReadOptions, metric: MetricSpec
) -> bool:
    """Whether each text of a pair is a row of its own."""
    if len(columns) < 2:
        return False
    if options.pairs:
        return options.pairs == "separate"
    gives_one_score = roles.class_count == 1 or all(len(port.shape or ()) == 1 for port in roles.outputs)
    gives_one_score |= metric.ranks and roles.class_count == 2
    if metric.pairs is None and not (gives_one_score and (options.text or _known_pair(columns))):
        raise InputError(
            f"{table.origin} has two columns of text: {listed(columns)}. Say how the model reads them: "
            "--metric spearman or --set reading.pairs=separate if it embeds each by itself, "
            "--set reading.pairs=joint for a cross-encoder, or --set reading.text=COLUMN for one of them alone."
        )
    return metric.pairs == "separate" or (metric.pairs == "by output" and not gives_one_score)


def _known_pair(texts: Sequence[str]) -> tuple[str, ...]:
    for names in _PAIRS:
        first, second = (find_column(texts, name) for name in names)
        if first and second:
            return first, second
    return ()


def _prose_columns(table: Table, columns: Sequence[str]) -> list[str]:
    rows = list(islice(table.read(columns), SAMPLED_ROWS))
    return [name for name in columns if any(_is_prose(row.cells[name]) for row in rows)]


def _is_prose(cell: object) -> bool:
    """Several words, or a script without spaces. A language's code, a user's name or a date is neither."""
    if isinstance(cell, list | tuple):
        return any(isinstance(part, str) and _is_prose(part) for part in cell)
    return isinstance(cell, str) and re.search(r"[^\W\d]\S{0,20}\s[^\W\d]|[\u0e00-\ud7ff]{4}", cell) is not None
