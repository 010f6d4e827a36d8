"""Copies in the home of what a job reads from a bucket. From there on they are files like any others."""

import json
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from calibrant.buckets.bucket import Bucket, Versions, is_plain
from calibrant.errors import CalibrantError, InputError
from calibrant.progress import track
from calibrant.store.gc import downloads_folder, held_download
from calibrant.store.objects import Store, file_digest

THREADS = 16


class Mirror:
    def __init__(self, store: Store, bucket: Bucket, folder: Path) -> None:
        self._store, self._bucket, self._root = store, bucket, folder / bucket.scheme
        self._listing = folder / "versions.json"
        self._known: dict[str, list[str | None]] = {}
        """By key: the object's version, and the copy's digest."""
        self._wanted: set[Path] = set()
        with suppress(FileNotFoundError, ValueError):
            self._known = json.loads(self._listing.read_bytes())

    def path(self, key: str) -> Path:
        return self._root / key

    def fetch(self, listing: Callable[[], Versions]) -> list[str]:
        """Downloads those of the listed objects that have changed, and gives the keys of all."""
        versions = listing()
        if odd := [key for key in versions if not is_plain(key)]:
            raise InputError(f"{self._bucket.address_of(odd[0])} has an empty part, `.` or `..` in its key. Rename it.")
        folders = {parent for key in versions for parent in self.path(key).parents}
        # Hadoop marks a folder by an object of its name.
        keys = [key for key in versions if self.path(key) not in folders]
        self._wanted.update(map(self.path, keys))
        if stale := [key for key in keys if not self._is_current(key, versions[key])]:
            threads = ThreadPoolExecutor(THREADS)
            try:
                digests = list(track(threads.map(self._download, stale), "Downloading", len(stale)))
            finally:
                threads.shutdown(cancel_futures=True)
            # A large object comes in parts, which may be of two versions.
            if not {key: versions[key] for key in stale}.items() <= listing().items():
                raise CalibrantError(f"{self._bucket.address} changed while it was being read. Run the job again.")
            self._known |= {key: [versions[key], digest] for key, digest in zip(stale, digests, strict=True)}
            self._listing.write_text(json.dumps(self._known))
        return keys

    def drop_the_rest(self) -> None:
        for path in sorted(self._root.rglob("*"), reverse=True):
            if path.is_file() and path not in self._wanted:
                path.unlink()
            elif path.is_dir() and not any(path.iterdir()):
                path.rmdir()

    def _is_current(self, key: str, version: str | None) -> bool:
        path = self.path(key)
        return bool(version) and path.is_file() and self._known.get(key) == [version, file_digest(path)]

    def _download(self, key: str) -> str:
        path, pending = self.path(key), self._store.scratch_path()
        try:
            self._bucket.download(key, pending)
            # What was an object may be a folder by now, and the other way round.
            for parent in path.parents:
                if parent.is_file():
                    parent.unlink(missing_ok=True)
            if path.is_dir():
                shutil.rmtree(path)
            path.parent.mkdir(parents=True, exist_ok=True)
            return file_digest(pending.replace(path))
        finally:
            pending.unlink(missing_ok=True)


@contextmanager
def mirror_of(store: Store, bucket: Bucket, use: str) -> Iterator[Mirror]:
    """Afterwards it holds just what was fetched in the block."""
    with held_download(store, f"{use} {bucket.address}") as folder:
        mirror = Mirror(store, bucket, folder)
        yield mirror
        mirror.drop_the_rest()


def origin_of(store: Store, path: Path) -> str | None:
    """The address that a file is a copy of."""
    if not path.is_relative_to(downloads_folder(store)):
        return None
    _, scheme, *parts = path.relative_to(downloads_folder(store)).parts
    return f"{scheme}://{'/'.join(parts)}"
