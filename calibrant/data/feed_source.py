"""How rows become runs of a model. A row may take many runs, each fed from the outputs of those before."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from calibrant.arrays import Array, Feeds
from calibrant.data.batch import Batch
from calibrant.runtime.protocol import Session


@dataclass(frozen=True)
class Workload:
    """Runs whose time a user waits for. Any model with the same inputs can repeat them."""

    name: str
    runs: Sequence[Feeds]
    tokens: int = 0
    """How many it reads or makes, where speed is told in those."""


class FeedSource:
    """Feeds each batch as it is, once. A subclass makes feeds of its own."""

    outputs: tuple[str, ...] | None = None
    """The names of what `drive` gives, unless that is the model's own outputs."""

    def drive(self, session: Session) -> Session:
        """From a session of the model, one that takes a batch's feeds and gives the outputs to judge."""
        return session

    def follow(self, feeds: Feeds, expected: Sequence[Array]) -> Feeds:
        """The feeds with which another model takes the same way as the one that gave these outputs."""
        return feeds

    def unscored(self) -> FeedSource:
        """One that leaves out of its outputs what only a metric reads."""
        return self

    def vary(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        return batches

    def longest(self, batches: Iterator[Batch]) -> Batch | None:
        """One row made of many, for a model whose user will go on for longer than any of them."""
        return None

    def probes(self, feeds: Feeds) -> list[Feeds]:
        """The batch, and other forms of it that a rewritten model must take as its source does."""
        return [feeds]

    def check(self, source: Session, feeds: Feeds) -> None:
        """Refuses a source model that does not behave as this class assumes."""

    def workloads(self, session: Session, batch: Batch, rows: int | None) -> list[Workload]:
        """`session` is of any model that can make the feeds. `rows` is the size of batch that the user asked for."""
        return [Workload("batch", [batch.feeds])]
