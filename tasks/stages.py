"""A stage is a task whose steps are tasks inside it. Prefect draws it as one bar, which opens."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from prefect import State
from prefect.context import FlowRunContext
from prefect.states import Completed, Failed
from prefect.transactions import CommitMode, transaction

from calibrant.errors import explain
from calibrant.tasks.lineage import Lineage
from calibrant.tasks.prefect_task import as_task

# Not the task's function or argument: Dask sends those along with each step, and the work holds the whole run.
_work: ContextVar[Callable[[], State[Any]]] = ContextVar("work")


def run_stage[Made](lineage: Lineage, title: str, work: Callable[[], Made]) -> Made:
    if FlowRunContext.get() is None:
        return work()
    made: list[Made] = []
    errors: list[Exception] = []

    def attempt() -> State[Any]:
        first = len(lineage.done)
        try:
            # Else a stage that fails would mark its finished steps as rolled back.
            with transaction(commit_mode=CommitMode.EAGER):
                made.append(work())
        except Exception as error:
            errors.append(error)
            return Failed(message=explain(error))
        steps = lineage.done[first:]
        if refusal := next((state for _, state in steps if state and state.is_failed()), None):
            return Failed(name=refusal.name, message=refusal.message)
        reused = sum(use.reused for use, _ in steps)
        return Completed(message=f"{lineage.task_run_name(title)}: {len(steps) - reused} run, {reused} reused")

    token = _work.set(attempt)
    try:
        task = as_task(_stage, title, lineage, "A stage of the run. Open it for its steps.")
        state = task(wait_for=lineage.last_stage(), return_state=True)
    finally:
        _work.reset(token)
    if errors:
        raise errors[0]
    lineage.stages.append(state)
    return made[0]


def _stage() -> State[Any]:
    return _work.get()()
