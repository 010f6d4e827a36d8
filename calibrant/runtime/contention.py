"""Whether other work keeps this process from its cores. Linux tells; elsewhere the machine counts as quiet."""

import hashlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

# A quiet machine still has its daemons. One rival for two cores costs several times this share of the time.
CALM_SHARE = 0.2
PROBES, CALM_PROBES, PROBE_BYTES = 10, 3, 1 << 23


class Watch:
    """Over the time since it was made."""

    def __init__(self) -> None:
        self._waited, self._start = _waited(), time.perf_counter()

    def was_disturbed(self) -> bool:
        seconds = time.perf_counter() - self._start
        return sum(now - self._waited.get(thread, 0) for thread, now in _waited().items()) > CALM_SHARE * seconds


def machine_is_busy() -> bool:
    """Asks for two cores a few times, for some milliseconds each."""
    threads, work, calm = min(2, os.process_cpu_count() or 1), bytes(PROBE_BYTES), 0
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(PROBES):
            watch = Watch()
            list(pool.map(hashlib.sha512, [work] * threads))
            calm += not watch.was_disturbed()
            if calm == CALM_PROBES:
                return False
    return True


def still_holds(*, was_busy: bool) -> bool:
    """What was timed on a busy machine is kept only until the machine is quiet."""
    return not was_busy or machine_is_busy()


def _waited() -> dict[str, float]:
    """The seconds that each thread has been ready to run, but without a core."""
    waits = {}
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(OSError):  # The thread has ended.
            waits[thread.name] = int((thread / "schedstat").read_text().split()[1]) / 1e9
    return waits
