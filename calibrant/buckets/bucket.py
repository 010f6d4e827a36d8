"""The few requests that are made of a bucket, through fsspec. A library's own message may quote a credential."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from calibrant.errors import CalibrantError, InputError

# The libraries are extras, so their errors go by name.
REFUSALS = {"PermissionError", "NoCredentialsError", "PartialCredentialsError", "ProfileNotFound"}
REFUSALS |= {"DefaultCredentialsError", "RefreshError", "ClientAuthenticationError"}
Versions = dict[str, str | None]
"""By key, what changes whenever the object's content does."""


class Bucket:
    """Keys begin with the bucket's name, as in fsspec."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.scheme, _, key = address.partition("://")
        self.key = key.removesuffix("/")
        if not is_plain(self.key):
            raise InputError(f"{address} has an empty part, `.` or `..`. Write it as {self.scheme}://bucket/path.")
        try:
            import fsspec

            kind = fsspec.get_filesystem_class(self.scheme)
        except ImportError:
            raise InputError(f"{address} needs a library. Install Calibrant with its `{self.scheme}` extra.") from None
        with self._asking(refusals={"ValueError"}):
            self._files = kind()

    def address_of(self, key: str) -> str:
        return f"{self.scheme}://{key}"

    def check_exists(self) -> None:
        # A policy may open only a part of the bucket.
        with self._asking(), suppress(PermissionError):
            self._files.info(self.key.partition("/")[0])

    def file(self, key: str) -> Versions:
        """Empty unless one object has this key."""
        with self._listing(), suppress(FileNotFoundError):
            return _versions([self._files.info(key)])
        return {}

    def inside(self, key: str) -> Versions:
        with self._listing(), suppress(FileNotFoundError):
            return _versions(self._files.ls(key, detail=True))
        return {}

    def below(self, key: str) -> Versions:
        """At any depth. With a limit on that, fsspec passes over the folders that it fails to list."""
        with self._listing(), suppress(FileNotFoundError):
            found = {} if self.file(key) else _versions(self._files.find(key, detail=True).values())
            return {name: version for name, version in found.items() if name.startswith(f"{key}/")}
        return {}

    def read(self, key: str) -> bytes:
        with self._asking():
            return bytes(self._files.cat_file(key))

    def write(self, key: str, content: bytes) -> None:
        with self._asking():
            self._files.pipe_file(key, content)

    def download(self, key: str, path: Path) -> None:
        with self._asking():
            self._files.get_file(key, str(path))

    def upload(self, path: Path, key: str) -> None:
        """The object appears when its last byte has arrived."""
        with self._asking():
            self._files.put_file(str(path), key)

    def copy(self, key: str, to: str) -> None:
        with self._asking():
            self._files.cp_file(key, to)

    def remove(self, keys: Iterable[str]) -> None:
        for key in keys:
            with self._asking(), suppress(FileNotFoundError):
                self._files.rm_file(key)

    @contextmanager
    def _listing(self) -> Iterator[None]:
        with self._asking():
            self._files.invalidate_cache()
            yield

    @contextmanager
    def _asking(self, refusals: Iterable[str] = ()) -> Iterator[None]:
        try:
            yield
        except CalibrantError:
            raise
        except FileNotFoundError:
            raise InputError(f"{self.address} or its bucket does not exist. Check the address.") from None
        except Exception as error:
            kind = type(error).__name__
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            if kind in (*REFUSALS, *refusals) or {getattr(error, key, 0) for key in ("code", "status_code")} & {
                401,
                403,
            }:
                raise InputError(f"{self.address} is closed to you ({kind}). Check your credentials.") from None
            raise CalibrantError(
                f"The bucket of {self.address} did not answer ({kind}). Run again: finished steps are kept."
            ) from None


def is_plain(key: str) -> bool:
    """Whether the key can be a path below a folder, and stay there."""
    return {"", ".", ".."}.isdisjoint(key.split("/")) and "\0" not in key


def _versions(entries: Iterable[dict[str, Any]]) -> Versions:
    """Consoles make a folder by an empty object whose key ends in a slash."""
    files = (entry for entry in entries if entry["type"] == "file" and not entry["name"].endswith("/"))
    return {entry["name"]: entry.get("ETag") or entry.get("etag") for entry in files}
