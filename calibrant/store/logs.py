"""The logs of the processes that Calibrant starts."""

from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

LOG_BYTES = 1 << 20


def open_log(path: Path) -> BinaryIO:
    with suppress(FileNotFoundError):
        if path.stat().st_size > LOG_BYTES:
            path.replace(path.with_suffix(".old"))
    return path.open("ab")
