"""The speed of two models, measured side by side."""

import math
import time
from collections.abc import Callable, Sequence
from statistics import geometric_mean

from calibrant.arrays import Array, Feeds
from calibrant.records import Record
from calibrant.runtime.contention import Watch, machine_is_busy
from calibrant.runtime.protocol import Session

BURST_SECONDS = 0.06
MIN_ROUNDS = 3
ATTEMPTS = 3
# Two sessions of one model differ by this much, for as long as they live: their memory lies differently.
SESSION_NOISE = 0.03
DISPATCH_NOISE_SECONDS = 1e-5
# A race is decided once its rounds are this far above the speed-up that is wanted, and this close to each other.
CLEAR_LEAD, CLEAR_SCATTER = 1.25, 0.03

Opener = Callable[[int], Session]
"""Opens a model with that many threads."""
Round = tuple[float, float]
"""Each model's best time in a burst, one straight after the other."""


class Speed(Record):
    base_ms: float
    other_ms: float
    speedup: float
    noise: float
    """The share by which the speed-up may be off."""
    scatter: float
    """The part of the noise that comes from rounds that disagree."""
    busy: bool = False
    """Whether other work took the cores, so that the times are the CPU time of one thread."""

    @property
    def is_faster(self) -> bool:
        """Beyond the noise."""
        return self.speedup > 1 + self.noise

    def reaches(self, speedup: float) -> bool:
        """Scatter is no excuse: measuring for longer takes it away."""
        return self.speedup * (1 + self.noise - self.scatter) >= speedup

    def settles(self, speedup: float) -> bool:
        """Whether measuring for longer is unlikely to show that the model falls short."""
        return self.reaches(speedup * (1 + self.scatter))


class Race:
    """Times two models in alternating bursts, so that a change in the machine's pace hits both alike.

    Only rounds in which no thread waited for a core count. A thread that waits stalls its whole session, by an amount
    that no pairing cancels. So where other work leaves too few rounds, the race goes by the CPU time of one thread.
    """

    def __init__(self, base: Opener, other: Opener, threads: int) -> None:
        self._openers, self._threads, self._busy = (base, other), threads, False
        self._watching = True
        self._sessions: list[Session] = []

    def base(self, feeds: Feeds) -> list[Array]:
        """Runs the first model."""
        return self._opened()[0](feeds)

    def measure(self, runs: Sequence[Feeds], seconds: float, wanted: float = 0, *, hasty: bool = False) -> Speed:
        """A speed-up that is not clearly the one wanted is measured again, in new sessions.

        If `hasty`, one that clearly is ends the race before its time.
        """
        enough = CLEAR_LEAD * max(wanted, 1) if hasty else math.inf
        rounds: list[Round] = []
        for attempt in range(ATTEMPTS):
            if attempt:
                self._sessions = []
            rounds += self._rounds(runs, seconds, enough)
            if len(rounds) < MIN_ROUNDS:
                _wait_for_idle_threads()
                # A model of several sessions has more threads than cores, and gets in its own way wherever it runs.
                self._watching, self._busy = False, machine_is_busy()
                self._sessions = [] if self._busy else self._sessions
                rounds = self._rounds(runs, seconds, enough)
            speed = summarize_rounds(rounds, busy=self._busy)
            if speed.settles(wanted):
                break
        return speed

    def _opened(self) -> list[Session]:
        self._sessions = self._sessions or [opener(1 if self._busy else self._threads) for opener in self._openers]
        return self._sessions

    def _rounds(self, runs: Sequence[Feeds], seconds: float, enough: float) -> list[Round]:
        base, other = self._opened()
        for feeds in runs:
            base(feeds)
            other(feeds)
        rounds: list[Round] = []
        burst, disturbed = min(BURST_SECONDS, seconds / (2 * MIN_ROUNDS)), 0
        deadline = time.perf_counter() + seconds
        while max(len(rounds), disturbed) < MIN_ROUNDS or time.perf_counter() < deadline:
            if (first := self._burst(base, runs, burst)) and (second := self._burst(other, runs, burst)):
                rounds.append((first, second))
                if _are_clear(rounds, enough):
                    break
            else:
                disturbed += 1
        return rounds

    def _burst(self, run: Session, runs: Sequence[Feeds], seconds: float) -> float | None:
        """The best time of the runs. None if other work got in the way."""
        _wait_for_idle_threads()
        clock, watch = time.process_time if self._busy else time.perf_counter, Watch()
        best, deadline = math.inf, time.perf_counter() + seconds
        while best == math.inf or time.perf_counter() < deadline:
            start = clock()
            for feeds in runs:
                run(feeds)
            best = min(best, clock() - start or math.inf)
        return None if self._watching and watch.was_disturbed() else best


def _are_clear(rounds: Sequence[Round], speedup: float) -> bool:
    is_ahead = all(base > other * speedup for base, other in rounds)
    return len(rounds) >= MIN_ROUNDS and is_ahead and summarize_rounds(rounds).scatter <= CLEAR_SCATTER


def summarize_rounds(rounds: Sequence[Round], *, busy: bool = False) -> Speed:
    """The median of the rounds' ratios. The ratios about a standard error to either side of it give the doubt."""
    ordered = sorted(rounds, key=lambda times: times[0] / times[1])
    ratios = [base / other for base, other in ordered]
    outer = int((len(ratios) - math.sqrt(len(ratios))) / 2)
    scatter = math.sqrt(ratios[-1 - outer] / ratios[outer]) - 1
    # Each model's best time may come from another round, and the two would then contradict the speed-up.
    base, other = map(geometric_mean, zip(ordered[len(ordered) // 2], ordered[(len(ordered) - 1) // 2], strict=True))
    return Speed(
        base_ms=base * 1e3,
        other_ms=other * 1e3,
        speedup=base / other,
        noise=SESSION_NOISE + DISPATCH_NOISE_SECONDS / base + scatter,
        scatter=scatter,
        busy=busy,
    )


def _wait_for_idle_threads() -> None:
    """A session's threads spin for a while after a run, and would take cores from the other session."""
    pause = 0.01
    for _ in range(10):
        used = time.process_time()
        time.sleep(pause)
        if time.process_time() - used < pause / 10:
            return
