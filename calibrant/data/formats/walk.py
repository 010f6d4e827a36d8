"""Walks the user's folders, past what is not data."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from calibrant.errors import InputError
from calibrant.store.objects import MARKER

MAX_FILES = 2_000_000
MAX_DEPTH = 32
_STRAY_FOLDERS = re.compile(r"__macosx|__pycache__|_delta_log|_temporary")
_STRAY_FILES = re.compile(r"(readme|licen[cs]e)(\.(txt|md|rst))?|thumbs\.db|desktop\.ini|_success|_(common_)?metadata")


def is_stray(name: str, *, is_folder: bool) -> bool:
    """What operating systems, editors and archives leave among the data."""
    strays = _STRAY_FOLDERS if is_folder else _STRAY_FILES
    return name.startswith((".", "~$")) or strays.fullmatch(name.casefold()) is not None


def is_in_home(folder: Path) -> bool:
    """Whether Calibrant wrote it. The home often lies beside the data."""
    return any((place / MARKER).exists() for place in (folder, *folder.parents))


def walk(folder: Path) -> list[str]:
    """The files below a folder, as sorted relative paths. Links are followed, and each folder is entered once."""
    entered: set[Path] = set()

    def below(place: Path, prefix: str) -> Iterator[str]:
        if (real := place.resolve()) in entered or (place / MARKER).exists():
            return
        if prefix.count("/") > MAX_DEPTH:
            raise InputError(f"{folder} nests deeper than the limit of {MAX_DEPTH} folders.")
        entered.add(real)
        with os.scandir(place) as entries:
            found = sorted((entry.name, entry.is_dir(), entry.is_file()) for entry in entries)
        for name, is_folder, is_file in found:
            if is_folder and not is_stray(name, is_folder=True):
                yield from below(place / name, f"{prefix}{name}/")
            elif is_file and not is_stray(name, is_folder=False):
                yield prefix + name

    names = []
    for name in below(folder, ""):
        names.append(name)
        if len(names) > MAX_FILES:
            raise InputError(f"{folder} holds more than {MAX_FILES:,} files. Name a part of it.")
    return names
