"""What the terminal shows while a run is going."""

import logging
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    SpinnerColumn,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

from calibrant import progress
from calibrant.errors import printable


@contextmanager
def only_our_output() -> Iterator[None]:
    """Standard output is kept for the result: what users' code and libraries print goes to standard error."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with warnings.catch_warnings():
            if not os.environ.get("CALIBRANT_DEBUG"):
                warnings.simplefilter("ignore")
                # Else Prefect complains of each log line that its server does not take.
                logging.raiseExceptions = False
                os.environ.update(HF_HUB_VERBOSITY="error")
            yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)


def showing_progress() -> AbstractContextManager[None]:
    console = Console(stderr=True)
    return _bar(console) if console.is_terminal else _lines()


@contextmanager
def _lines() -> Iterator[None]:
    """For a log file: counts and an estimate, while a step is long."""
    pace = progress.Pace("starting")
    with progress.listening(pace), progress.telling(pace, lambda line: print(printable(line), file=sys.stderr)):
        yield


@contextmanager
def _bar(console: Console) -> Iterator[None]:
    """One line that shows the work now going."""
    title = TextColumn("{task.description}", markup=False)
    columns = SpinnerColumn(), title, BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), TimeRemainingColumn()
    bars = Progress(*columns, console=console, transient=True, refresh_per_second=4)
    shown, lock = {"starting": bars.add_task("starting", total=None)}, threading.Lock()

    def listener(title: str, done: int, total: int) -> None:
        with lock:
            if title not in shown:
                bars.remove_task(shown.popitem()[1])
                shown[title] = bars.add_task(title, total=total or None)
            bars.update(shown[title], completed=done)

    with progress.listening(listener), bars:
        yield
