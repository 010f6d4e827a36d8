"""The INT8 model's speed against the FP32 model's, as a user's sessions would run them."""

from calibrant.config.gate import TimingOptions
from calibrant.data.dataset import Dataset
from calibrant.records import Ref
from calibrant.runtime.protocol import open_model
from calibrant.runtime.timing import Speed, compare_speed
from calibrant.store.documents import Document
from calibrant.store.objects import Store

LONGER = 3


class Timing(Document):
    speed: Speed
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
    feeds = Dataset(store, rows).typical_batch(options.batch_size).feeds
    base, other = (open_model(store.path(ref), runtime, options.threads, spin=True) for ref in (source, emitted))
    speed = compare_speed(base, other, feeds, options.seconds)
    if not speed.settles(min_speedup):
        speed = compare_speed(base, other, feeds, LONGER * options.seconds)
    return Timing(
        speed=speed,
        min_speedup=min_speedup,
        runtime=runtime,
        machine=machine,
        threads=options.threads,
        shapes={name: feed.shape for name, feed in feeds.items()},
    ).put(store)


def speed_passed(store: Store, timing: Ref) -> bool:
    """Whether a timing may be reused. A failure may be the machine's load, so it is measured again."""
    return Timing.get(store, timing).passed
