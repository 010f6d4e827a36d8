"""Starts the flow for the command line and for Python. Whatever takes time to start is started first."""

import gc
import importlib
import logging
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from calibrant import progress
from calibrant.config.job import Job
from calibrant.imports import quick_imports
from calibrant.results import Result
from calibrant.servers.prefect_server import prefect_session, reaching_prefect
from calibrant.targets.pass_lists import pass_lists
from calibrant.tasks.job_run import open_job_run

# A session changes the process's environment and logging, so calls from several threads take turns.
_one_session = threading.RLock()


def launch(job: Job, in_memory: Mapping[str, object] | None = None, *, owns_process: bool = False) -> Result:
    """Inside a running Prefect flow, this one becomes its subflow."""
    pass_lists(job)  # An unknown target or pass is refused before anything starts.
    is_nested = _is_in_a_flow()
    with open_job_run(job, in_memory) as run, ExitStack() as stack:
        if not is_nested:
            stack.enter_context(_one_session)
        if not (owns_process or gc.get_freeze_count()):
            stack.callback(gc.unfreeze)
        with quick_imports():
            if not is_nested:
                stack.enter_context(_quiet_session(job.home))
            from calibrant.flows.quantize import quantize_flow, read_ahead

        if not is_nested:
            read_ahead(run)
        progress.announce("waiting for Prefect")
        with reaching_prefect():
            return quantize_flow(job)


def _is_in_a_flow() -> bool:
    if "prefect" not in sys.modules:
        return False
    from prefect.context import FlowRunContext, TaskRunContext

    return bool(FlowRunContext.get() or TaskRunContext.get())


@contextmanager
def _quiet_session(home: Path) -> Iterator[None]:
    """Prefect's log goes to its UI alone, and the root logger, which its import takes over, is given back."""
    root, prefect, silence = logging.getLogger(), logging.getLogger("prefect"), logging.NullHandler()
    handlers, level, propagate = root.handlers[:], root.level, prefect.propagate
    try:
        with prefect_session(home):
            importlib.import_module("prefect.main")
            root.handlers, prefect.propagate = handlers, False
            prefect.addHandler(silence)
            yield
    finally:
        prefect.removeHandler(silence)
        prefect.propagate = propagate
        root.setLevel(level)
