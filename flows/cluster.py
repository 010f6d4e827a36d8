"""Fans a job out on Dask, when `execution.dask` asks for it."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any

from prefect.context import FlowRunContext
from prefect.task_runners import TaskRunner

from calibrant.errors import CalibrantError, InputError
from calibrant.tasks.job_run import JobRun

WORKER_WAIT_SECONDS = 120


def for_each_model(run: JobRun, work: Callable[[JobRun, str], None]) -> None:
    """One model after another; or all at once, each from a thread that sends its steps to the cluster."""
    context, address = FlowRunContext.get(), run.job.execution.dask
    if address is None or context is None:
        for model in run.job.model:
            work(run, model)
        return
    # The runner is set here, not on the flow, since a scheduled flow learns its job only once it runs.
    with ThreadPoolExecutor(len(run.job.model)) as threads, dask_runner(address) as runner:
        _await_workers(runner, address)
        with context.model_copy(update={"task_runner": runner}):
            futures = [threads.submit(copy_context().run, work, run, model) for model in run.job.model]
        for error in [future.exception() for future in futures]:
            if error:
                raise error


def dask_runner(address: str) -> TaskRunner[Any]:
    try:
        from prefect_dask.task_runners import DaskTaskRunner
    except ModuleNotFoundError as error:
        raise InputError("execution.dask needs Dask. Install Calibrant with its `dask` extra.") from error
    if address != "local":
        return DaskTaskRunner(address=address)
    # Steps use all cores by themselves, and hold memory that Dask's limit cannot spill.
    workers = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": None}
    quiet = {"env": {"PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL"}, "silence_logs": logging.CRITICAL}
    return DaskTaskRunner(cluster_kwargs={**workers, **quiet, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"})


def _await_workers(runner: Any, address: str) -> None:
    try:
        runner.client.wait_for_workers(1, WORKER_WAIT_SECONDS)
    except OSError as error:
        raise CalibrantError(f"No Dask worker answers at {address}. Start the scheduler and its workers.") from error
