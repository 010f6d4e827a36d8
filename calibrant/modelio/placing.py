"""Puts a written folder in its place, and tells an earlier result from a folder that must not be replaced."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import ValidationError

from calibrant.errors import InputError
from calibrant.modelio.folder_files import RECEIPT
from calibrant.records import Record
from calibrant.store.objects import file_digest, sync


class Receipt(Record):
    """What Calibrant wrote to a folder, by path below it."""

    sha256: dict[str, str]
    earlier: dict[str, str] | None = None
    """The files that these are still replacing, in a bucket."""

    @staticmethod
    def of(folder: Path) -> Receipt:
        return Receipt(sha256={name: file_digest(path) for name, path in _files(folder).items()})

    @staticmethod
    def parse(content: bytes) -> Receipt | None:
        with suppress(ValidationError):
            return Receipt.model_validate_json(content)
        return None

    def to_bytes(self) -> bytes:
        return self.model_dump_json(indent=1, exclude_none=True).encode()

    def digests(self, name: str) -> set[str]:
        return {files[name] for files in (self.sha256, self.earlier or {}) if name in files}


def foreign_file(folder: Path) -> str | None:
    """One that Calibrant did not write, or that has been changed since."""
    if not (folder / RECEIPT).is_file():
        return next((path.name for path in folder.iterdir()), None)
    if (receipt := Receipt.parse((folder / RECEIPT).read_bytes())) is None:
        return RECEIPT
    for name, path in _files(folder).items():
        if not (receipt.digests(name) and path.is_file() and file_digest(path) in receipt.digests(name)):
            return name
    return None


@contextmanager
def staging_beside(out: Path) -> Iterator[Path]:
    """A path of the same name, on the same file system. Whatever is left beside it is removed."""
    parent = Path(os.path.realpath(out) if out.is_dir() else out).parent
    parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".calibrant-", dir=parent) as folder:
        yield Path(folder, out.name)


def move_folder(staged: Path, out: Path) -> None:
    """From `staging_beside(out)`, where an earlier result goes. No reader sees files of both."""
    out, earlier = Path(os.path.realpath(out)), staged.with_name(f"{staged.name}.earlier")
    if out.exists():
        if foreign := foreign_file(out):
            raise InputError(f"--out {out} now holds {foreign}, which Calibrant did not write. Name another folder.")
        staged.chmod(out.stat().st_mode)
        out.rename(earlier)
    try:
        staged.rename(out)
    finally:
        if earlier.exists() and not out.exists():
            earlier.rename(out)
    sync(out.parent)


def _files(folder: Path) -> dict[str, Path]:
    """A subfolder that cannot be looked into counts as a file: it may hold anything."""
    paths = (
        path
        for path in sorted(folder.rglob("*"))
        if path.is_symlink() or not (path.is_dir() and os.access(path, os.R_OK | os.X_OK))
    )
    return {path.relative_to(folder).as_posix(): path for path in paths if path != folder / RECEIPT}
