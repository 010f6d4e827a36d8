"""Progress of long steps, for whoever listens. The engine reports; the command line draws, and logs get lines."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import copy_context

Listener = Callable[[str, int, int], None]

FIRST_LINE_SECONDS, LONGEST_SILENCE_SECONDS = 10.0, 60.0

listeners: list[Listener] = []


def track[Item](
    items: Iterable[Item], title: str, total: int, size: Callable[[Item], int] = lambda _: 1
) -> Iterator[Item]:
    """Yields `items`, telling each listener the title, the work done and the total."""
    done = 0
    _tell(title, done, total)
    for item in items:
        yield item
        done += size(item)
        _tell(title, done, total)


def announce(title: str) -> None:
    """Tells the listeners of work whose size is not known."""
    _tell(title, 0, 0)


def _tell(title: str, done: int, total: int) -> None:
    for listener in tuple(listeners):
        listener(title, done, total)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    listeners.append(listener)
    try:
        yield
    finally:
        listeners.remove(listener)


class Pace:
    """A listener that can tell how the work in hand is going."""

    def __init__(self, step: str, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._step = step, clock()
        self._loop = "", 0, 0, 0.0, 0.0

    def __call__(self, title: str, done: int, total: int) -> None:
        now = self._clock()
        if not total:
            self._step = title, now
        self._loop = title, done, total, self._loop[3] if done else now, now

    @property
    def seconds(self) -> float:
        """Since the step began."""
        return self._clock() - self._step[1]

    def __str__(self) -> str:
        title, done, total, began, counted = self._loop
        if done >= total:
            return f"{self._step[0]}: {duration(self.seconds)} so far"
        left = f", about {duration((counted - began) * (total - done) / done)} left" if done else ""
        return f"{title}: {done} of {total}{left}"


@contextmanager
def telling(pace: Pace, say: Callable[[str], object]) -> Iterator[None]:
    """Says how a long step is going, less often as it goes on. From a thread, since one item may take minutes."""
    ended = threading.Event()

    def tell() -> None:
        while not ended.wait(min(max(FIRST_LINE_SECONDS, pace.seconds / 4), LONGEST_SILENCE_SECONDS)):
            if pace.seconds >= FIRST_LINE_SECONDS / 2:
                say(str(pace))

    thread = threading.Thread(target=copy_context().run, args=[tell], daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.{int(seconds < 10)}f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
