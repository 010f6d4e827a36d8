"""Makes a Prefect task of an engine step. The store does the reuse, so Prefect's cache is off."""

import threading
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Concatenate, cast

from prefect import State, Task, get_run_logger
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext, TaskRunContext
from prefect.states import Completed, Failed
from threadpoolctl import threadpool_limits

from calibrant import progress
from calibrant.errors import CalibrantError, hiding_credentials, printable, redact
from calibrant.gate.verdict import Verdict
from calibrant.records import Ref
from calibrant.runtime.heap import returning_memory
from calibrant.runtime.machine import thread_limit
from calibrant.store.claims import ClaimingStore
from calibrant.store.objects import Store
from calibrant.store.steps import StepRecord, perform, step_key
from calibrant.tasks.lineage import Lineage
from calibrant.tasks.states import GATE_FAILED, REUSED
from calibrant.tasks.step_results import describe

_this_machine = threading.Lock()


@dataclass(frozen=True)
class Step[**Arguments]:
    """Called like its engine function, without the store. A positional argument is another name for it."""

    lineage: Lineage
    name: str
    function: Callable[Concatenate[Store, Arguments], Ref]
    _: KW_ONLY
    identify: Callable[[dict[str, Any]], Mapping[str, object]] = dict
    """From the arguments, what the result depends on: a file's digest for its path, say."""
    lasting: Callable[[Store, Ref], bool] = lambda store, ref: True
    local: bool = False
    """Reads the user's files or code, or a clock: it stays on the flow's machine, and runs alone there."""

    def __call__(self, name: str = "", /, *none: Arguments.args, **arguments: Arguments.kwargs) -> Ref:
        return self.start(name, *none, **arguments)()

    def start(self, name: str = "", /, *none: Arguments.args, **arguments: Arguments.kwargs) -> Callable[[], Ref]:
        """Gives a function that waits for the result. With Dask, the step runs meanwhile."""
        lineage, name = self.lineage, name or self.name
        work = self._work(name, arguments)
        progress.announce(lineage.task_run_name(name))
        if FlowRunContext.get() is None:
            return partial(lineage.add, name, work(), None)

        def finish(state: State[str]) -> Ref:
            # A failed state has no result, but the verdict is in the store.
            record = work() if state.name == GATE_FAILED else StepRecord.model_validate_json(state.result())
            return lineage.add(name, record, state, edges)

        # The arguments travel inside `work`, where Prefect does not search them for edges and find false ones.
        task: Any = as_task(_call, name, lineage, self.function.__doc__ or name)
        edges = lineage.upstream(arguments)
        told = partial(_told, work, lineage.task_run_name(name), lineage.run.store.home, lineage.run.id)
        if self.local or not lineage.run.job.execution.dask:
            with _this_machine if self.local else nullcontext():
                return partial(finish, task(told, wait_for=edges, return_state=True))
        future = task.submit(told, wait_for=edges)

        def wait() -> Ref:
            future.result(raise_on_failure=False)
            return finish(future.state)

        return wait

    def _work(self, name: str, arguments: dict[str, Any]) -> Callable[[], StepRecord]:
        # Dask pickles the work, so it must not refer to `self`, which holds the whole run.
        function, identify, lasting, local = self.function, self.identify, self.lasting, self.local
        home, maker, inputs = self.lineage.run.store.home, self.lineage.run.id, identify(arguments)
        key = step_key(name, inputs)

        def make(store: Store) -> Ref:
            artifact = cast(Callable[..., Ref], function)(store, **arguments)
            # Or the new content would be recorded under the old content's key.
            if local and step_key(name, identify(arguments)) != key:
                raise CalibrantError(f"A file changed while the step {name} was reading it. Run the job again.")
            return artifact

        def work() -> StepRecord:
            if step_key(name, inputs) != key:
                raise CalibrantError(
                    "A Dask worker has another version of Calibrant or its libraries. Install the same ones."
                )
            store = ClaimingStore(home)
            with returning_memory(), threadpool_limits(thread_limit()) if thread_limit() else nullcontext():
                return perform(store, name, inputs, partial(make, store), maker, lasting)

        return work


def as_task(
    function: Callable[..., Any], name: str, lineage: Lineage, description: str | None = None
) -> Task[..., Any]:
    run_name = lineage.task_run_name(name)
    return Task(
        function,
        name=name,
        description=description,
        task_run_name=lambda: run_name,
        cache_policy=NO_CACHE,
        persist_result=False,
    )


def _call(told: Callable[[], State[str]]) -> State[str]:
    with hiding_credentials():
        return told()


def _told(work: Callable[[], StepRecord], title: str, home: Path, maker: str) -> State[str]:
    """Does the work, and tells Prefect how it is going and what came of it."""
    log, pace, own = get_run_logger(), progress.Pace(title), TaskRunContext.get()

    def listen(title: str, done: int, total: int) -> None:
        if TaskRunContext.get() is own:
            pace(title, done, total)

    with progress.listening(listen), progress.telling(pace, lambda line: log.info(printable(redact(line)))):
        record = work()
    store = Store(home)
    if record.name == "verdict" and not (verdict := Verdict.get(store, record.artifact)).passed:
        log.warning(printable(verdict.refusal))
        return Failed(name=GATE_FAILED, message=printable(verdict.refusal))
    is_reused = record.maker != maker
    cost = "reused" if is_reused else f"in {progress.duration(record.seconds)}"
    message = f"{title}: {describe(store, record)}, {cost}"
    # As JSON, since Prefect draws an edge for any object that two results share.
    return Completed(name=REUSED if is_reused else "Completed", message=message, data=record.model_dump_json())
