"""Progress of long steps, for whoever listens. The engine reports; the command line draws."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")
Listener = Callable[[str, int, int], None]

listeners: list[Listener] = []


def track(items: Iterable[Item], title: str, total: int, size: Callable[[Item], int] = lambda _: 1) -> Iterator[Item]:
    """Yields `items`, telling each listener the title, the work done and the total."""
    done = 0
    for item in items:
        yield item
        done += size(item)
        for listener in listeners:
            listener(title, done, total)


def announce(title: str) -> None:
    """Tells the listeners of work whose size is not known."""
    for listener in listeners:
        listener(title, 0, 0)
