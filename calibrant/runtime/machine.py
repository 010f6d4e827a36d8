"""The CPU that a run's timings belong to."""

import os
import platform
import re
from functools import cache
from pathlib import Path

import joblib
import numpy as np


@cache
def _cpuinfo(field: str) -> str:
    description = Path("/proc/cpuinfo")
    found = re.search(rf"^(?:{field})\s*: (.+)", description.read_text() if description.exists() else "", re.MULTILINE)
    return found[1].strip() if found else ""


def cpu_name() -> str:
    return _cpuinfo("model name") or platform.processor() or platform.machine()


def cpu_features() -> str:
    """The vector instructions that NumPy finds, and those for 8- and 16-bit products, which it does not list."""
    levels = np.show_config("dicts")["SIMD Extensions"]
    products = re.findall(r"\w*(?:vnni|int8|i8mm|asimddp|bf16|fp16|asimdhp)\w*", _cpuinfo("flags|Features"))
    return " ".join([*levels.get("baseline", ()), *levels.get("found", ()), *products])


@cache
def cores() -> int:
    """Those that this process may use, by its affinity and its container's quota."""
    return int(joblib.cpu_count())


def thread_limit() -> int:
    """For libraries that count the machine's cores, not ours. It is 0, their own choice, where those are the same."""
    return cores() if cores() < (os.cpu_count() or 1) else 0


def machine() -> str:
    """Tells apart machines whose timings must not be shared."""
    return f"{cpu_name()}, {cores()} cores, {cpu_features()}"
