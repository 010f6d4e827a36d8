"""The speed of two models, measured side by side."""

import math
import time
from collections.abc import Sequence

from calibrant.arrays import Feeds
from calibrant.records import Record
from calibrant.runtime.protocol import Session

BURST_SECONDS = 0.06
MIN_BURSTS = 3
# Two sessions of one model differ by this much, for as long as they live: their memory lies differently.
SESSION_NOISE = 0.03
DISPATCH_NOISE_SECONDS = 1e-5
# Bursts that scatter more than this show a busy machine, which is no excuse for a slower model.
TRUSTED_SCATTER = 0.1


class Speed(Record):
    base_ms: float
    other_ms: float
    speedup: float
    noise: float
    """The share by which the speed-up may be off."""
    scatter: float
    """The part of the noise that comes from bursts that disagree."""

    def reaches(self, speedup: float) -> bool:
        return self.speedup * (1 + self.noise - max(0, self.scatter - TRUSTED_SCATTER)) >= speedup

    def settles(self, speedup: float) -> bool:
        """Whether measuring for longer is unlikely to show that the model falls short."""
        is_clear = self.scatter <= TRUSTED_SCATTER or self.speedup >= speedup * (1 + self.scatter)
        return is_clear and self.reaches(speedup)


def compare_speed(base: Session, other: Session, runs: Sequence[Feeds], seconds: float) -> Speed:
    """Times the models in alternating bursts, so that a change in the machine's load hits both alike."""
    bursts: tuple[list[float], list[float]] = ([], [])
    for feeds in runs:
        base(feeds)
        other(feeds)
    deadline = time.perf_counter() + seconds
    while len(bursts[0]) < MIN_BURSTS or time.perf_counter() < deadline:
        for run, times in zip((base, other), bursts, strict=True):
            _wait_for_idle_threads()
            times.append(_best_time(run, runs, min(BURST_SECONDS, seconds / (2 * MIN_BURSTS))))
    return summarize_bursts(*bursts)


def summarize_bursts(base: Sequence[float], other: Sequence[float]) -> Speed:
    """Other work only ever adds time, so the best burst is the estimate and its lead over the next is the doubt."""
    scatter = math.hypot(_lead_of_best(base), _lead_of_best(other))
    return Speed(
        base_ms=min(base) * 1e3,
        other_ms=min(other) * 1e3,
        speedup=min(base) / min(other),
        noise=SESSION_NOISE + DISPATCH_NOISE_SECONDS / min(base) + scatter,
        scatter=scatter,
    )


def _lead_of_best(times: Sequence[float]) -> float:
    ranked = sorted(times)
    return ranked[max(1, len(ranked) // 4)] / ranked[0] - 1


def _best_time(run: Session, runs: Sequence[Feeds], seconds: float) -> float:
    best, now = math.inf, time.perf_counter()
    deadline = now + seconds
    while now < deadline:
        start = now
        for feeds in runs:
            run(feeds)
        now = time.perf_counter()
        best = min(best, now - start)
    return best


def _wait_for_idle_threads() -> None:
    """A session's threads spin for a while after a run, and would take cores from the other session."""
    pause = 0.01
    for _ in range(10):
        used = time.process_time()
        time.sleep(pause)
        if time.process_time() - used < pause / 10:
            return
