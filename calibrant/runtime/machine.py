"""The CPU that a run's timings belong to."""

import os
import platform
import re
from functools import cache
from pathlib import Path

from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]


@cache
def cpu_name() -> str:
    description = Path("/proc/cpuinfo")
    found = re.search(r"^model name\s*: (.+)", description.read_text() if description.exists() else "", re.MULTILINE)
    return found[1].strip() if found else platform.processor() or platform.machine()


def cpu_features() -> str:
    return " ".join(name for name, present in __cpu_features__.items() if present)


def machine() -> str:
    """Tells apart machines whose timings must not be shared."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{cpu_name()}, {cores} cores, {cpu_features()}"
