"""The flows that `calibrant serve` deploys. Stored deployments name them by this module, so it must not move."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from datetime import datetime
from pathlib import Path
from typing import Any

from prefect import flow
from prefect.client.schemas.objects import State
from prefect.exceptions import FailedRun
from prefect.runtime import deployment
from prefect.states import Completed, Failed

from calibrant.config.operations import RetentionOptions
from calibrant.errors import GateError, InputError, exit_code_of, explain
from calibrant.flows.serve.timetable import GC_FLOW, JOB_FLOW, load_scheduled_job
from calibrant.flows.serve.trigger import FAILURES, UNCHANGED
from calibrant.imports import quick_imports
from calibrant.results import Result
from calibrant.store.served import end_with_serve
from calibrant.store.steps import step_key
from calibrant.tasks.job_run import JobRun, open_job_run
from calibrant.tracking.registry import find_alias
from calibrant.tracking.retention import sweep_home
from calibrant.tracking.scheduled_runs import last_settled, mark_settled


@flow(name=JOB_FLOW, persist_result=False)
def job_flow(job_file: str, home: str, force: bool = False) -> State[Any]:
    """Reads the job, its model and its data afresh. If any has changed: quantizes, registers and perhaps promotes."""

    def work() -> State[Any]:
        with open_job_run(load_scheduled_job(Path(job_file), Path(home))) as run:
            return _run_if_changed(run, force=force)

    return _unattended(work)


@flow(name=GC_FLOW, persist_result=False)
def gc_flow(home: str, keep_days: float, keep_runs: int) -> State[Any]:
    """Removes the artifacts that no kept run, registered model or running flow needs."""
    retention = RetentionOptions(keep_days=keep_days, keep_runs=keep_runs)
    return _unattended(lambda: Completed(message=sweep_home(Path(home), retention).summary))


def _unattended(work: Callable[[], State[Any]]) -> State[Any]:
    """Gives a state in place of an exception, whose traceback Prefect would log with any credentials in it."""
    end_with_serve()
    logging.getLogger("prefect.flow_runs").addFilter(_is_news)
    try:
        state = work()
    except Exception as error:
        state = Failed(name=FAILURES.get(exit_code_of(error), "Failed"), message=explain(error))
    print(f"{datetime.now():%F %T} {deployment.name}: {state.name}. {state.message}", flush=True)
    return state


def _is_news(record: logging.LogRecord) -> bool:
    """Prefect's engine raises a failed state again, and logs that as a fault of its own."""
    return not (record.exc_info and isinstance(record.exc_info[1], FailedRun))


def _run_if_changed(run: JobRun, *, force: bool) -> State[Any]:
    job_digest = hashlib.sha256(f"{run.job.name}/{run.job.registry.name}".encode()).hexdigest()
    asked = run.tracker.send(last_settled, experiment=run.job.tracking.experiment, job=job_digest)
    inputs, last = _inputs_digest(run), asked.result()
    if not force and inputs and last and last.inputs == inputs:
        if last.error:
            raise GateError(f"Nothing has changed since the MLflow run {last.run_id}. {last.error}")
        if _is_delivered(run):
            return Completed(name=UNCHANGED, message=f"Nothing has changed since the MLflow run {last.run_id}.")

    def settle(result: Result) -> None:
        # A slow moment of the machine must not count against the model for ever.
        was_slow = any(
            check.name == "speed" and check.mark == "FAIL" for each in result.outcomes for check in each.checks
        )
        seen = "" if was_slow else inputs or ""
        assert result.mlflow_run_id
        run.tracker.call(mark_settled, run_id=result.mlflow_run_id, job=job_digest, inputs=seen)

    from calibrant.flows.quantize import run_job

    try:
        result = run_job(run.job)
    except GateError as error:
        if error.result:
            settle(error.result)
        raise
    settle(result)
    return Completed(message=" ".join(each.registration.message for each in result.outcomes if each.registration))


def _inputs_digest(run: JobRun) -> str | None:
    """Of all that decides the result. None for bad input, which the flow then meets again and logs."""
    with quick_imports():
        from calibrant.evaluate.metrics.custom import metric_source
        from calibrant.flows.quantize import read_ahead
        from calibrant.targets.table import load_target

    job = run.job
    with suppress(InputError):
        # Outside the flow's context these steps are no tasks, so the DAG does not show them twice.
        read = Context().run(read_ahead, run)
        settings = job.model_dump(exclude={"schedule": True, "home": True, "execution": {"dask"}})
        targets = [load_target(name) for name in job.target]
        return step_key(
            "job", {"read": read, "job": settings, "targets": targets, "code": metric_source(job.gate.metric)}
        )
    return None


def _is_delivered(run: JobRun) -> bool:
    """Whether what the last run handed over is still there: a serving model, and each file."""
    from calibrant.buckets.results import is_written

    job = run.job
    for model in job.model:
        for target in job.target:
            name, out = job.registered_name(model, target), job.out_of(model, target)
            champion = name and run.tracker.call(find_alias, name=name, alias=job.registry.alias)
            if not champion or (out and not (is_written(out) if isinstance(out, str) else out.exists())):
                return False
    return True
