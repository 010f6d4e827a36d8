"""File locks that the kernel releases when their process ends, however it ends."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO


@contextmanager
def locked(path: Path, *, shared: bool = False) -> Iterator[None]:
    """Waits for the lock on `path`, and holds it."""
    with path.open("r" if shared and path.exists() else "a+") as file:
        fcntl.flock(file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        yield


@contextmanager
def held_file(path: Path, text: str = "") -> Iterator[TextIO]:
    """Puts a file at `path` that `is_held` from its first moment until the block or the process ends."""
    pending = path.with_suffix(".pending")
    with pending.open("w", buffering=1) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write(text)
        file.flush()
        pending.replace(path)
        yield file


def is_held(path: Path) -> bool:
    try:
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
