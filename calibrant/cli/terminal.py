"""What the terminal shows while a run is going."""

import logging
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn

from calibrant import progress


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


@contextmanager
def progress_bars() -> Iterator[None]:
    """One line that shows the work now going. A log file gets a line for each long loop instead."""
    console = Console(stderr=True)
    title = TextColumn("{task.description}", markup=False)
    columns = SpinnerColumn(), title, BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    bars = Progress(*columns, console=console, transient=True, refresh_per_second=4, disable=not console.is_terminal)
    shown = {"starting": bars.add_task("starting", total=None)}

    lock = threading.Lock()

    def listener(title: str, done: int, total: int) -> None:
        with lock:
            if title not in shown:
                bars.remove_task(shown.popitem()[1])
                shown[title] = bars.add_task(title, total=total or None)
                if total and not console.is_terminal:
                    print(f"{title}...", file=sys.stderr)
            bars.update(shown[title], completed=done)

    progress.listeners.append(listener)
    try:
        with bars:
            yield
    finally:
        progress.listeners.remove(listener)
