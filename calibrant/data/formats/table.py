"""What every reader gives: named columns, and their cells row by row."""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from calibrant.errors import InputError

# The one column of data that has no names: a bare array, or lines of text.
UNNAMED = "arr_0"
MAX_ROWS = 1_000_000
MAX_COLUMNS = 65536
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".avif", ".heic", ".heif"),
    *(".tif", ".tiff", ".gif", ".ppm", ".pgm", ".pbm", ".pnm"),
)
AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus")
LABEL_NAMES = ("label", "labels")
TEXT_NAMES = ("text", "sentence")
WORD_NAMES, TAG_NAMES = ("tokens", "words"), ("ner_tags", "tags", "ner")
PAIR_NAMES = (
    ("sentence1", "sentence2"),
    ("sentence_a", "sentence_b"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("text", "text_pair"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("premise", "hypothesis"),
)
USUAL_TEXT_NAMES = frozenset(TEXT_NAMES).union(*PAIR_NAMES)
SAMPLED_ROWS = 64
"""How many of its first rows tell what a column holds."""
_AUDIO_START = re.compile(rb"RIFF....WAVE|RF64|fLaC|OggS|ID3|\xff[\xe0-\xff]", re.DOTALL)
_NUMBERS = re.compile(r"[\s\[]*(?:[-+\u2212]?[.,]?\d[\d.,'\u2019eE+\-\s\[\]]*|true|false|nan|-?inf)", re.IGNORECASE)
# How pandas, R, Excel, databases and Weka write a number that is not there.
_MISSING = frozenset(("", "nan", "na", "n/a", "#n/a", "<na>", "null", "none", "\\n", "?"))
_NAMELESS = re.compile(r"|Unnamed: \d+(\.\d+)*|__index_level_\d+__")


class TableRow(NamedTuple):
    source: str
    """The file's name. It ends in a space where the row's number is to follow: "dev.tsv line "."""
    row: int
    cells: dict[str, Any]


class CellError(Exception):
    """A value that cannot be used. Whoever knows its row and column makes an `InputError` of it."""


class Table(ABC):
    columns: tuple[str, ...]
    texts: tuple[str, ...] = ()
    """The columns that hold words."""
    images: tuple[str, ...] = ()
    """The columns that hold pictures, or the names of their files."""
    clips: tuple[str, ...] = ()
    """The columns that hold audio, or the names of its files."""
    names_images = False
    """Whether the columns of pictures hold names."""
    class_names: Mapping[str, Sequence[str]] = {}
    """By column, the names that the file gives to its numbers."""
    has_single_values = True
    """Whether a cell may well be one number, and one of an input's many."""
    may_name_classes = True
    is_plain_text = False
    is_in_input_order = False
    """Whether the columns' places tell their inputs, where their names do not."""
    length: int | None = None
    """The number of rows, where they are slow enough to show progress."""
    notes: tuple[str, ...] = ()
    folders: tuple[str, ...] = ()
    """Those between the data's folder and the file."""
    first_row = 0
    """Set where the table is one batch of many, so that the numbers run on."""

    def __init__(self, origin: Path | str) -> None:
        self.origin = origin

    @property
    def name(self) -> str:
        return self.origin.name if isinstance(self.origin, Path) else self.origin

    @property
    def media(self) -> tuple[str, ...]:
        return self.images + self.clips

    @property
    def files(self) -> list[Path]:
        """Everything that reading depends on."""
        return [self.origin] if isinstance(self.origin, Path) else []

    @abstractmethod
    def read(self, columns: Sequence[str]) -> Iterator[TableRow]:
        """The rows, one at a time, with at least these columns."""

    def count_rows(self) -> int:
        """As far as it can be told without preparing them. Counting may stop past `MAX_ROWS`."""
        return self.length or 0

    def where(self, record: TableRow, column: str | None = None) -> str:
        place = place_of(record.source, record.row)
        place = str(self.origin.parent / place) if isinstance(self.origin, Path) else place
        return place if column in (None, UNNAMED) else f"{place}, column {quoted(column)}"

    def classify(self, first: Sequence[TableRow]) -> None:
        """Finds the columns of words and of files' names, by most of the first rows' cells that are strings."""
        if not first:
            # Without rows, no column is the wrong one.
            self.columns = ()
        texts, images, clips = [], [], []
        for name in self.columns:
            given = [record.cells[name] for record in first if name in record.cells]
            cells = [cell for cell in given if not is_blank(cell)]
            if 2 * sum(map(is_image_name, cells)) > len(cells):
                images.append(name)
            elif 2 * sum(map(is_clip, cells)) > len(cells):
                clips.append(name)
            elif holds_words(cells) or (given and plain_name(name) in USUAL_TEXT_NAMES):
                texts.append(name)
        self.texts, self.images, self.names_images = tuple(texts), tuple(images), bool(images)
        self.clips = tuple(clips)


def in_one_order(tables: Iterable[Table]) -> Iterator[Table]:
    """Gives columns the order of the first table that has the same names, since some are joined in that order."""
    orders: dict[frozenset[str], dict[str, int]] = {}
    for table in tables:
        names = list(map(plain_name, table.columns))
        order = orders.setdefault(frozenset(names), {name: at for at, name in enumerate(names)})
        if not table.is_in_input_order and names != list(order):
            places = {name: order[plain_name(name)] for name in table.columns}
            table.columns, table.texts, table.images = (
                tuple(sorted(kind, key=places.__getitem__)) for kind in (table.columns, table.texts, table.images)
            )
        yield table


def place_of(source: str, row: int) -> str:
    return f"{source}{row}" if source.endswith(" ") else source


def numbered_name(position: int) -> str:
    """Of a column in a file without a header."""
    return f"column {position + 1}"


def positional_name(position: int) -> str:
    """As `numpy.savez` names an array that it is given without a name."""
    return f"arr_{position}"


def is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def is_nameless(column: str) -> bool:
    """pandas saves its index without a name, and names it `Unnamed: 0` when it reads the file again."""
    return _NAMELESS.fullmatch(column) is not None


def is_missing(cell: object) -> bool:
    """For a cell that should hold a number."""
    return cell is None or (isinstance(cell, str) and cell.strip().casefold() in _MISSING)


def holds_words(column: Iterable[str]) -> bool:
    cells = [cell for cell in column if not is_missing(cell)]
    return bool(cells) and 2 * sum(map(spells_numbers, cells)) <= len(cells)


def spells_numbers(cell: str) -> bool:
    """Whether text looks like a number, or like a list of them."""
    return _NUMBERS.fullmatch(cell) is not None


def is_image_name(cell: object) -> bool:
    return isinstance(cell, str) and cell.strip().casefold().endswith(IMAGE_SUFFIXES)


def is_clip(cell: object) -> bool:
    """An audio file's name or bytes, bare or in the dict that Hugging Face's datasets use."""
    if isinstance(cell, Mapping):
        return "sampling_rate" in cell or is_clip(cell.get("bytes")) or is_clip(cell.get("path"))
    if isinstance(cell, bytes):
        return _AUDIO_START.match(cell) is not None
    return isinstance(cell, str | PurePath) and str(cell).strip().casefold().endswith(AUDIO_SUFFIXES)


@lru_cache(maxsize=MAX_COLUMNS)
def plain_name(name: str) -> str:
    """A name without the differences that people and exporters make: case, spacing and TensorFlow's affixes."""
    words = unicodedata.normalize("NFKC", name).casefold().replace("-", " ").split()
    return "_".join(words).removeprefix("serving_default_").removesuffix(":0")


def find_column(columns: Sequence[str], *names: str) -> str | None:
    """The first of `names` that is a column. An exact match comes before a loose one."""
    for name in names:
        found = [name] if name in columns else [column for column in columns if plain_name(column) == plain_name(name)]
        if found:
            return found[0]
    return None


def require_column(table: Table, name: str, setting: str) -> str:
    column = find_column(table.columns, name)
    if column is None:
        raise InputError(
            f"{table.origin} has no column {quoted(name)}, which {setting} names. "
            f"Its columns are {listed(table.columns)}."
        )
    return column


def quoted(value: object) -> str:
    """The user's text for a message: short, and with control characters spelled out."""
    text = str(value)
    return repr(text if len(text) <= 60 else f"{text[:57]}...")


def listed(names: Iterable[str]) -> str:
    shown = [quoted(name) for name in names]
    return ", ".join(shown[:12]) + (f" and {len(shown) - 12} more" if len(shown) > 12 else "") or "none"
