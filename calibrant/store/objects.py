"""Files named by the SHA-256 of their content."""

import errno
import hashlib
import os
import re
import stat
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from calibrant.errors import InputError
from calibrant.records import Ref

# An artifact's path below `objects/`: its digest and a suffix.
REF_PATTERN = re.compile(rb"(?:weights/)?[0-9a-f]{64}\.(?:onnx|json|parquet|arrow|npy|bin|html)")
# Only a whole string is a reference: a note or a path may name a file of the user's that is called by its hash.
_JSON_REF = re.compile(rb'(?<!\\)"(%b)"' % REF_PATTERN.pattern)
MARKER = ".calibrant"
HASHING_THREADS = min(os.cpu_count() or 1, 8)


def refs_in_json(content: bytes) -> list[Ref]:
    return [Ref(match.decode()) for match in _JSON_REF.findall(content)]


def claim_folder(folder: Path) -> Path:
    """Makes and marks a subfolder of the home, for its owner alone. One that someone else filled is never used."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise InputError(f"Cannot make {folder}: {error.strerror}. Choose another home with --home.") from error
    if is_read_only(folder):
        raise InputError(f"{folder} cannot be written. Choose another home with --home.")
    # The marker is looked for last: a concurrent first run writes it before anything else.
    if any(folder.iterdir()) and not (folder / MARKER).exists():
        raise InputError(f"{folder} holds files that Calibrant did not write. Choose another home with --home.")
    if not (folder / MARKER).exists():
        # An empty folder that was there already may be a volume that another user owns.
        with suppress(PermissionError):
            _withdraw(folder, stat.S_IRWXG | stat.S_IRWXO)
        (folder / MARKER).touch()
    return folder


def is_read_only(folder: Path) -> bool:
    return os.access(folder, os.F_OK) and not os.access(folder, os.W_OK | os.X_OK)


def _withdraw(path: Path, permissions: int) -> None:
    path.chmod(stat.S_IMODE(path.stat().st_mode) & ~permissions)


def file_digest(path: Path) -> str:
    """SHA-256 of a file, read once per process for as long as the file stays the same."""
    status = path.stat()
    return _digest(path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@lru_cache(maxsize=65536)
def _digest(path: Path, *identity: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sync(path: Path) -> None:
    """Flushes a file or folder to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Store:
    """The artifacts of one home. Safe to share between threads and processes."""

    def __init__(self, home: Path) -> None:
        self.home = home.resolve()
        self.root = self.home / "store"
        self.objects, self.steps, self.scratch = (self.root / name for name in ("objects", "steps", "scratch"))
        self._make_folders()

    def _make_folders(self) -> None:
        claim_folder(self.root)
        for folder in (self.objects / "weights", self.steps, self.scratch):
            folder.mkdir(parents=True, exist_ok=True)

    def path(self, ref: Ref) -> Path:
        return self.objects / ref

    def scratch_path(self, suffix: str = "") -> Path:
        """A fresh name on the store's file system. The caller removes what it puts there."""
        return self.scratch / f"{uuid.uuid4().hex}{suffix}"

    def put_bytes(self, content: bytes | memoryview, suffix: str, folder: str = "") -> Ref:
        ref = Ref(f"{folder}{hashlib.sha256(content).hexdigest()}{suffix}")
        if not self._is_sound(ref):
            self._write(lambda path: path.write_bytes(content), lambda _: ref)
        return ref

    def put_file(self, write: Callable[[Path], object], suffix: str, folder: str = "") -> Ref:
        """Stores what `write` puts at the path that it is given."""
        return self._write(write, lambda path: Ref(f"{folder}{file_digest(path)}{suffix}"))

    def members(self, ref: Ref) -> set[Ref]:
        """The artifacts that this one names: a graph's weights, a document's parts."""
        if not ref.endswith((".json", ".onnx")):
            return set()
        content = self.path(ref).read_bytes()
        if ref.endswith(".json"):
            return set(refs_in_json(content))
        return {Ref(match.decode()) for match in REF_PATTERN.findall(content)}

    def is_intact(self, ref: Ref) -> bool:
        """Whether the artifact and all its members are present and match their names."""
        unchecked = {ref}
        with ThreadPoolExecutor(HASHING_THREADS) as threads:
            while unchecked:
                if not all((threads.map if len(unchecked) > 1 else map)(self._is_sound, unchecked)):
                    return False
                unchecked = {member for whole in unchecked for member in self.members(whole)}
        return True

    def _is_sound(self, ref: Ref) -> bool:
        path = self.path(ref)
        return path.is_file() and file_digest(path) == path.stem

    def _write(self, write: Callable[[Path], object], name: Callable[[Path], Ref]) -> Ref:
        pending = self.scratch_path()
        try:
            write(pending)
            ref = name(pending)
            if not self._is_sound(ref):
                sync(pending)
                _withdraw(pending, 0o222)
                pending.replace(self.path(ref))
            return ref
        finally:
            pending.unlink(missing_ok=True)
