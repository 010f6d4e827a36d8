"""Keeps an MLflow run open for each of a model's targets, and ends it with how the target fared."""

from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context, copy_context
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import TracebackType
from typing import Self

from prefect import State, get_run_logger
from prefect.runtime import deployment, flow_run

from calibrant import progress
from calibrant.errors import CalibrantError, TrackingError, explain, redact
from calibrant.results import Outcome
from calibrant.store.runs import RunRecord, save_run
from calibrant.tasks.lineage import Lineage
from calibrant.tasks.prefect_task import as_task
from calibrant.tasks.publishing import judged_outcome
from calibrant.tracking.contents import gather
from calibrant.tracking.runs import Opened, close_run, open_run


class TrackedRuns:
    def __init__(self, shared: Lineage, model: str) -> None:
        self._run, self._model, self._created = shared.run, model, datetime.now(UTC)
        self._label = shared.label
        self._lineages = dict.fromkeys(self._run.job.target, shared)
        self._opened: dict[str, Future[Opened]] = {}

    def __enter__(self) -> Self:
        self._opened = {target: self._open(target) for target in self._lineages}
        for target, opened in self._opened.items():
            # MLflow takes seconds to start, and no step waits for it. Its thread needs our context to log.
            opened.add_done_callback(partial(self._log_link, copy_context(), target))
        return self

    def branch(self, *targets: str) -> Lineage:
        """A lineage for the next steps of these targets, which have come the same way so far."""
        apart = "+".join(targets) if len(targets) < len(self._lineages) else ""
        lineage = self._lineages[targets[0]].branch(", ".join(filter(None, [self._label, apart])))
        self._lineages |= dict.fromkeys(targets, lineage)
        return lineage

    def publish(self, target: str) -> State[None]:
        """Logs a judged model, passed or failed."""
        lineage = self._lineages[target]
        progress.announce(lineage.task_run_name("publish"))

        def publish() -> None:
            """Logs the settings, metrics, graphs and the model to MLflow."""
            self._close(judged_outcome(lineage, self._model, target))

        state: State[None] = as_task(publish, "publish", lineage)(wait_for=lineage.last_stage(), return_state=True)
        state.result()
        self._run.published.append(state)
        return state

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        for target, lineage in self._lineages.items():
            if error and (self._model, target) not in self._run.outcomes:
                outcome = self._run.outcomes[self._model, target] = Outcome(
                    status="error",
                    error=explain(error),
                    model=redact(self._model),
                    target=target,
                    tracking_uri=self._run.tracker.uri,
                    steps=lineage.steps,
                )
                # The first error is the one to tell, and a server that is down is not waited for twice.
                with suppress(CalibrantError, OSError):
                    self._opened[target].result()
                    self._close(outcome)

    def _log_link(self, context: Context, target: str, opened: Future[Opened]) -> None:
        if not (opened.cancelled() or opened.exception()):
            place = opened.result().run_url or opened.result().mlflow_run_id
            line = f"MLflow run for {', '.join(filter(None, [self._label, target]))}: {place}"
            context.run(lambda: get_run_logger().info(line))

    def _open(self, target: str) -> Future[Opened]:
        job = self._run.job
        apart = [name for name, among in ((job.title_of(self._model), job.model), (target, job.target)) if among[1:]]
        source = "schedule" if deployment.id else "check" if job.candidate else "run"
        return self._run.tracker.send(
            open_run,
            name=" ".join([job.name, *apart]),
            job=job.model_copy(update={"model": (self._model,), "target": (target,)}),
            tags={
                "prefect.flow_run_id": flow_run.id,
                "prefect.flow_run_url": flow_run.ui_url,
                "mlflow.source.name": source,
            },
            started=self._created.timestamp(),
        )

    def _close(self, outcome: Outcome) -> None:
        run, target = self._run, outcome.target
        # An outage when the run began may be over by now.
        if isinstance(self._opened[target].exception(), TrackingError):
            self._opened[target] = self._open(target)
        opened = self._opened[target].result()
        outcome = outcome.model_copy(update=opened._asdict())
        facts = {"model": outcome.model, "target": target, "status": outcome.status, "steps": outcome.steps}
        record = {"id": outcome.mlflow_run_id, "job": run.job.name, "created": self._created, **facts}
        save_run(run.store, RunRecord.model_validate(record))
        with TemporaryDirectory(dir=run.store.scratch) as folder:
            contents = gather(run.store, outcome, Path(folder))
            model_uri = run.tracker.call(close_run, run_id=opened.mlflow_run_id, outcome=outcome, contents=contents)
        run.outcomes[self._model, target] = outcome.model_copy(update={"model_uri": model_uri})
