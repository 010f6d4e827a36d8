"""The INT8 model's speed against the FP32 model's, as a user's sessions would run them."""

from functools import partial

from pydantic import Field

from calibrant.config.gate import TimingOptions
from calibrant.data.dataset import Dataset
from calibrant.graph.parts import open_in_runtime
from calibrant.records import Ref
from calibrant.runtime.contention import still_holds
from calibrant.runtime.timing import Race, Speed
from calibrant.store.documents import Document
from calibrant.store.objects import Store

SECONDS = 1.5


class Timing(Document):
    speed: Speed
    """Of a generative model, the phase that gains less."""
    phases: dict[str, Speed] = Field(default_factory=dict)
    """Of a generative model: reading a `prompt`, and making a `token`."""
    tokens: dict[str, int] = Field(default_factory=dict)
    """How many each phase reads or makes."""
    min_speedup: float
    runtime: str
    machine: str
    threads: int
    shapes: dict[str, tuple[int, ...]]
    """Of the timed batch."""

    @property
    def passed(self) -> bool:
        return self.speed.reaches(self.min_speedup)


def measure_speed(
    store: Store,
    *,
    source: Ref,
    emitted: Ref,
    rows: Ref,
    runtime: str,
    options: TimingOptions,
    min_speedup: float,
    machine: str,
) -> Ref:
    """Times both models on a typical batch. `min_speedup` is 0 where speed is only reported."""
    base, other = (partial(open_in_runtime, store, store.path(ref), runtime, spin=True) for ref in (source, emitted))
    race = Race(base, other, options.threads)
    workloads = Dataset(store, rows).workloads(race.base, options.batch_size)
    measure = partial(race.measure, seconds=options.seconds or SECONDS, wanted=min_speedup, hasty=not options.seconds)
    speeds = {workload.name: measure(workload.runs) for workload in workloads}
    runs = [feeds for workload in reversed(workloads) for feeds in workload.runs]
    return Timing(
        speed=min(speeds.values(), key=lambda each: (each.reaches(min_speedup), each.speedup)),
        phases=speeds if len(speeds) > 1 else {},
        tokens={workload.name: workload.tokens for workload in workloads if workload.tokens},
        min_speedup=min_speedup,
        runtime=runtime,
        machine=machine,
        threads=options.threads,
        shapes={name: feed.shape for feeds in runs for name, feed in feeds.items()},
    ).put(store)


def speed_passed(store: Store, timing: Ref) -> bool:
    """Whether a timing may be reused. A failure may be the machine's load, so it is measured again."""
    timed = Timing.get(store, timing)
    was_busy = any(speed.busy for speed in (timed.speed, *timed.phases.values()))
    return timed.passed and still_holds(was_busy=was_busy and timed.min_speedup > 0)
