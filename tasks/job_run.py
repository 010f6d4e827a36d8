"""What the steps of one flow run share. Importing this does not import Prefect, so MLflow can start first."""

import uuid
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import product
from typing import Any, cast

from calibrant.config.job import Job
from calibrant.errors import CalibrantError, GateError, TrackingError, explain
from calibrant.results import Outcome, Result
from calibrant.store.claims import ClaimingStore
from calibrant.tracking.process import Tracker
from calibrant.tracking.runs import describe_run


@dataclass(frozen=True)
class JobRun:
    job: Job
    store: ClaimingStore
    tracker: Tracker
    in_memory: Mapping[str, object]
    """The `model`, `data` or `eval` that Python passed as an object. Prefect is never given them."""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    _known: dict[Hashable, Any] = field(default_factory=dict)
    outcomes: dict[tuple[str, str], Outcome] = field(default_factory=dict)
    """By model and target, as they end."""
    published: list[object] = field(default_factory=list)
    """The states of the `publish` tasks."""
    registrations: dict[tuple[str, str], Callable[[], None]] = field(default_factory=dict)
    """By model and target, those that wait for the whole job to pass."""

    def once[Found](self, key: Hashable, find: Callable[[], Found]) -> Found:
        """Asks a hub or a registry once, so that the whole run sees the same answer."""
        if key not in self._known:
            self._known[key] = find()
        return cast(Found, self._known[key])

    def result(self) -> Result:
        pairs = product(self.job.model, self.job.target)
        return Result.of([self.outcomes[pair] for pair in pairs if pair in self.outcomes])

    def require_passed(self) -> None:
        if not (result := self.result()).passed:
            raise GateError(result.error)

    def describe_ends(self) -> None:
        """Tells MLflow where each passed model went. The job is over, so nothing here may fail it."""
        with suppress(TrackingError):
            for outcome in self.outcomes.values():
                if outcome.mlflow_run_id and (outcome.out or outcome.registration):
                    self.tracker.call(describe_run, run_id=outcome.mlflow_run_id, outcome=outcome)

    def failure(self, error: Exception) -> CalibrantError:
        """The error as users get it: one message with no credentials, and what had been done by then."""
        failure = (type(error) if isinstance(error, CalibrantError) else CalibrantError)(explain(error))
        if self.outcomes:
            status = "failed" if isinstance(error, GateError) else "error"
            failure.result = self.result().model_copy(update={"status": status, "error": str(failure)})
        return failure


_current: ContextVar[JobRun | None] = ContextVar("run", default=None)


@contextmanager
def open_job_run(job: Job, in_memory: Mapping[str, object] | None = None) -> Iterator[JobRun]:
    """The run that a caller has already opened for this job, or else a new one."""
    opened = _current.get()
    if opened and opened.job == job:
        yield opened
        return
    store = ClaimingStore(job.home)
    with store.lease(), closing(Tracker(job.home)) as tracker:
        run = JobRun(job, store, tracker, in_memory or {})
        token = _current.set(run)
        try:
            yield run
        finally:
            _current.reset(token)
            run.describe_ends()
