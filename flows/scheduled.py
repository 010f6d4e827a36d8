"""The flows that `calibrant serve` deploys. Stored deployments name them by this module, so it must not move."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from datetime import datetime
from pathlib import Path
from typing import Any

from prefect import flow, get_run_logger
from prefect.client.schemas.objects import State
from prefect.runtime import deployment, flow_run
from prefect.states import Completed

from calibrant import progress
from calibrant.config.operations import RetentionOptions
from calibrant.errors import GateError, InputError, printable, redact
from calibrant.flows.ending import completed, failed, is_news, naming_its_ending
from calibrant.flows.serve.timetable import GC_FLOW, JOB_FLOW, load_scheduled_job, run_name
from calibrant.imports import quick_imports
from calibrant.results import Result
from calibrant.store.served import end_with_serve
from calibrant.store.steps import step_key
from calibrant.tasks.job_run import JobRun, open_job_run
from calibrant.tasks.states import UNCHANGED
from calibrant.tracking.registry import find_alias
from calibrant.tracking.retention import sweep_home
from calibrant.tracking.scheduled_runs import last_settled, mark_settled

FORCE = "to run it anyway, set the parameter `force`, as `calibrant trigger --force` does"


def _run_name() -> str:
    return run_name(deployment.name, flow_run.scheduled_start_time)


@naming_its_ending
@flow(name=JOB_FLOW, flow_run_name=_run_name, persist_result=False)
def job_flow(job_file: str, home: str, force: bool = False) -> State[Any]:
    """Reads the job, its model and its data afresh. If any has changed: quantizes, registers and perhaps promotes."""

    def work() -> State[Any]:
        with open_job_run(load_scheduled_job(Path(job_file), Path(home))) as run:
            return _run_if_changed(run, force=force)

    return _unattended(work)


@flow(name=GC_FLOW, flow_run_name=_run_name, persist_result=False)
def gc_flow(home: str, keep_days: float, keep_runs: int) -> State[Any]:
    """Removes the artifacts that no kept run, registered model or running flow needs."""
    retention = RetentionOptions(keep_days=keep_days, keep_runs=keep_runs)
    return _unattended(lambda: Completed(message=sweep_home(Path(home), retention).summary))


def _unattended(work: Callable[[], State[Any]]) -> State[Any]:
    """Gives a state in place of an exception, whose traceback Prefect would log with any credentials in it."""
    end_with_serve()
    logging.getLogger("prefect.flow_runs").addFilter(is_news)
    try:
        state = work()
    except Exception as error:
        state = failed(error)
    print(f"{datetime.now():%F %T} {deployment.name}: {state.name}. {state.message}", flush=True)
    return state


def _run_if_changed(run: JobRun, *, force: bool) -> State[Any]:
    job_digest = hashlib.sha256(f"{run.job.name}/{run.job.registry.name}".encode()).hexdigest()
    asked = run.tracker.send(last_settled, experiment=run.job.tracking.experiment, job=job_digest)
    inputs, last = _inputs_digest(run), asked.result()
    if not force and inputs and last and last.inputs == inputs:
        since = f"Nothing has changed since the MLflow run {last.url or last.run_id} ({FORCE})."
        if last.error:
            raise GateError(f"{last.error} {since}")
        if _is_delivered(run):
            return Completed(name=UNCHANGED, message=since)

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
    return completed(result)


def _inputs_digest(run: JobRun) -> str | None:
    """Of all that decides the result. None for bad input, which the flow then meets again and logs."""
    with quick_imports():
        from calibrant.evaluate.metrics.custom import metric_source
        from calibrant.flows.quantize import read_ahead
        from calibrant.targets.table import load_target

    job, log, pace = run.job, get_run_logger(), progress.Pace("Inputs")
    with suppress(InputError):
        with progress.listening(pace), progress.telling(pace, lambda line: log.info(printable(redact(line)))):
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
