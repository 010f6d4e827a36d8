"""Gives freed memory back to the system, so that one step's peak does not stand on another's."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

# A collection takes up to a tenth of a second, which most passes do not.
WORTH_COLLECTING = 16 << 20


@contextmanager
def returning_memory() -> Iterator[None]:
    process = psutil.Process()
    before = process.memory_info().rss
    yield
    if process.memory_info().rss - before > WORTH_COLLECTING:
        gc.collect()
    # Only glibc keeps freed blocks in this way, and only glibc has the function.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
