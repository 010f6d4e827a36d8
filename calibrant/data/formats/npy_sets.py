"""One `.npy` file for each of the model's inputs."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath

from calibrant.data.formats.npy import ArrayTable, npy_column
from calibrant.data.formats.table import UNNAMED, plain_name

_PART = r"(?:\d+|train|test|val|valid|dev|calib)"
_NUMBERED = re.compile(rf"(?:{_PART}[-_.])?(.+?)(?:[-_.]{_PART}|\d+)?")


class NpySet(ArrayTable):
    def __init__(self, files: dict[str, Path], *, is_one_of_many: bool) -> None:
        self._files = list(files.values())
        super().__init__(self._files[0], {column: npy_column(path) for column, path in files.items()})
        self.may_be_one_feed = is_one_of_many
        self.is_in_input_order = UNNAMED in files

    @property
    def files(self) -> list[Path]:
        return self._files


def find_sets(names: Sequence[str], inputs: Collection[str], others: Collection[str]) -> list[dict[str, str]]:
    """The files that belong together, by column: `x.npy`, `7/x.npy`, `x_7.npy` or `x/7.npy` for an input `x`.

    `inputs` and `others` are the plain names of the columns that are looked for. There may be no such sets.
    """
    sets: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    # scikit-learn's users call the samples X and the labels y.
    usual = {"y": "label", "x": UNNAMED} if len(inputs) == 1 else {}
    unnamed, wanted = [], {*inputs, *others}
    for name in names:
        if place := _place(PurePosixPath(name), wanted | usual.keys()):
            column, plain = place[0], plain_name(place[0])
            sets[place[1]][column if plain in wanted else usual[plain]] = name
        else:
            unnamed.append(name)
    columns = {plain_name(column) for files in sets.values() for column in files}
    if not columns.isdisjoint((*inputs, UNNAMED)):
        # A lone column needs no joining, and the files beside it may be more of the same.
        return [] if len(columns) == len(inputs) == 1 and unnamed else list(sets.values())
    # Such as images.npy beside labels.npy.
    return [{UNNAMED: unnamed[0], **files} for files in sets.values()] if len(unnamed) == len(sets) == 1 else []


def _place(path: PurePosixPath, columns: Collection[str]) -> tuple[str, tuple[str, ...]] | None:
    """The file's column, and what is left of its path without that."""
    if path.suffix.casefold() != ".npy":
        return None
    numbered = _NUMBERED.fullmatch(path.stem)
    for column, at in ((path.stem, -1), (numbered[1] if numbered else "", -1), (path.parent.name, -2)):
        if plain_name(column) in columns:
            rest = [*path.parent.parts, path.stem]
            rest[at] = rest[at].replace(column, "", 1)
            return column, tuple(rest)
    return None
