"""CoNLL files: a word and its tag on each line, and a blank line after each sentence."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from calibrant.data.formats.lines import read_lines
from calibrant.data.formats.table import Table, TableRow, quoted
from calibrant.errors import InputError

MAX_WORDS = 100_000
SAMPLED_LINES = 512
_TAG = re.compile(r"O|([BIESLU])-(\S+)")


class ConllTable(Table):
    """The word is a line's first field, and the tag its last."""

    columns = ("tokens", "tags")
    texts = ("tokens",)

    def __init__(self, path: Path, encoding: str) -> None:
        super().__init__(path)
        self._path, self._encoding = path, encoding

    def read(self, columns: Sequence[str]) -> Iterator[TableRow]:
        words, tags, start = list[str](), list[str](), 0
        for number, line in enumerate(chain(read_lines(self._path, self._encoding), [""]), 1):
            fields = line.split()
            if not fields or fields[0] == "-DOCSTART-":
                if words:
                    yield TableRow(f"{self.name} line ", start, {"tokens": words, "tags": tags})
                words, tags = [], []
            elif _is_comment(fields):
                continue
            elif len(fields) < 2:
                raise InputError(f"{self._path} line {number}: {quoted(line.strip())} is not a word and its tag.")
            elif len(words) == MAX_WORDS:
                raise InputError(f"{self._path} line {start} begins a sentence of more than {MAX_WORDS:,} words.")
            else:
                start = start if words else number
                words.append(fields[0])
                tags.append(fields[-1])


def looks_like_conll(path: Path, encoding: str) -> bool:
    """Whether a blank line parts sentences, and nearly all other lines end in an IOB tag."""
    lines = [line.split() for line in islice(read_lines(path, encoding), SAMPLED_LINES)]
    tagged = [
        len(fields) > 1 and bool(_TAG.fullmatch(fields[-1])) for fields in lines if fields and not _is_comment(fields)
    ]
    return [] in lines and sum(tagged) > 0.9 * len(tagged)


def split_tag(tag: str) -> tuple[str, str]:
    """The prefix and the entity's type, which is empty outside one. A tag without a prefix is an entity by itself."""
    parts = _TAG.fullmatch(tag := tag.upper())
    return (parts[1] or "O", parts[2] or "") if parts else ("S", tag)


def _is_comment(fields: list[str]) -> bool:
    """Such as "# sent_id = 3". A hash is also a word."""
    return fields[0] == "#" and len(fields) != 2 and not _TAG.fullmatch(fields[-1])
