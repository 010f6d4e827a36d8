"""Which columns hold the text, and whether two of them are one input or two."""

import re
from collections.abc import Sequence

from calibrant.config.metrics import MetricSpec
from calibrant.config.reading import ReadOptions
from calibrant.data.formats.table import PAIR_NAMES, TEXT_NAMES, Table, find_column, listed, plain_name, require_column
from calibrant.data.prepare.input_roles import InputRoles
from calibrant.errors import InputError

_IDENTIFIER = re.compile(r"(.*_)?(id|idx|index|guid|uuid|url)")


def find_text(table: Table, free: Sequence[str], options: ReadOptions) -> tuple[str, ...]:
    """One or two of the `free` columns, or none if there is no text."""
    if options.text:
        return tuple(require_column(table, name, "reading.text") for name in options.text)
    texts = [name for name in free if name in table.texts]
    for names in PAIR_NAMES:
        first, second = (find_column(texts, name) for name in names)
        if first and second:
            return first, second
    texts = [name for name in texts if not _IDENTIFIER.fullmatch(plain_name(name))] or texts
    if (named := find_column(texts, *TEXT_NAMES)) and not (options.pairs and len(texts) == 2):
        return (named,)
    if len(texts) > 2:
        raise InputError(
            f"{table.origin} has several columns of text: {listed(texts)}. "
            "Name one with --set reading.text=COLUMN, or a pair with --set 'reading.text=[FIRST, SECOND]'."
        )
    return tuple(texts)


def are_separate(
    table: Table, columns: Sequence[str], roles: InputRoles, options: ReadOptions, metric: MetricSpec
) -> bool:
    """Whether each text of a pair is a row of its own."""
    if len(columns) < 2:
        return False
    if options.pairs:
        return options.pairs == "separate"
    if metric.pairs is None:
        raise InputError(
            f"{table.origin} has two columns of text: {listed(columns)}. Say how the model reads them: "
            "--metric spearman or --set reading.pairs=separate if it embeds each by itself, "
            "--set reading.pairs=joint for a cross-encoder, or --set reading.text=COLUMN for one of them alone."
        )
    gives_one_score = roles.class_count == 1 or all(len(port.shape or ()) == 1 for port in roles.outputs)
    return metric.pairs == "separate" or (metric.pairs == "by output" and not gives_one_score)
