"""What every reader gives: named columns, and their cells row by row."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

# The one column of data that has no names: a bare array, or lines of text.
UNNAMED = "arr_0"
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")
LABEL_NAMES = ("label", "labels")
TEXT_NAMES = ("text", "sentence")


class Record(NamedTuple):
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
    notes: tuple[str, ...] = ()
    first_row = 0
    """Set where the table is one batch of many, so that the numbers run on."""

    def __init__(self, origin: Path | str) -> None:
        self.origin = origin

    @property
    def name(self) -> str:
        return self.origin.name if isinstance(self.origin, Path) else self.origin

    @property
    def files(self) -> list[Path]:
        """Everything that reading depends on."""
        return [self.origin] if isinstance(self.origin, Path) else []

    @abstractmethod
    def read(self, columns: Sequence[str]) -> Iterator[Record]:
        """The rows, one at a time, with at least these columns."""

    def where(self, record: Record) -> str:
        place = place_of(record.source, record.row)
        return str(self.origin.parent / place) if isinstance(self.origin, Path) else place


def place_of(source: str, row: int) -> str:
    return f"{source}{row}" if source.endswith(" ") else source


def is_image_name(cell: object) -> bool:
    return isinstance(cell, str) and cell.strip().casefold().endswith(IMAGE_SUFFIXES)


def plain_name(name: str) -> str:
    """A name without the differences that people and exporters make: case, spacing and TensorFlow's affixes."""
    return "_".join(name.casefold().replace("-", " ").split()).removeprefix("serving_default_").removesuffix(":0")


def find_column(columns: Sequence[str], *names: str) -> str | None:
    """The first of `names` that is a column. An exact match comes before a loose one."""
    for name in names:
        found = [name] if name in columns else [column for column in columns if plain_name(column) == plain_name(name)]
        if found:
            return found[0]
    return None


def quoted(value: object) -> str:
    """The user's text for a message: short, and with control characters spelled out."""
    text = str(value)
    return repr(text if len(text) <= 60 else f"{text[:57]}...")


def listed(names: Iterable[str]) -> str:
    shown = [quoted(name) for name in names]
    return ", ".join(shown[:12]) + (f" and {len(shown) - 12} more" if len(shown) > 12 else "") or "none"
