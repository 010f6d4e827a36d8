"""Spreads a step's work over the cores."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from calibrant.runtime.machine import cores

# Each worker holds a batch's activations or a layer's covariance.
MOST_WORKERS = 4
WORKERS = min(cores(), MOST_WORKERS)
THREADS_EACH = cores() // WORKERS


def in_parallel[Item, Result](work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Results in order. Unlike `Executor.map`, it reads only a few items ahead."""
    with ThreadPoolExecutor(WORKERS) as pool:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 3 * WORKERS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
