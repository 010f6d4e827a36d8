"""Makes a Prefect task of an engine step. The store does the reuse, so Prefect's cache is off."""

import threading
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Concatenate, Generic, ParamSpec, Self

from prefect import State, Task
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext

from calibrant import progress
from calibrant.errors import CalibrantError, hiding_credentials
from calibrant.records import Ref
from calibrant.runtime.heap import returning_memory
from calibrant.store.claims import ClaimingStore
from calibrant.store.objects import Store
from calibrant.store.steps import StepRecord, perform, step_key
from calibrant.tasks.lineage import Lineage

Arguments = ParamSpec("Arguments")

_this_machine = threading.Lock()


@dataclass(frozen=True)
class Step(Generic[Arguments]):
    """Called like its engine function, with a lineage in place of the store."""

    name: str
    function: Callable[Concatenate[Store, Arguments], Ref]
    _: KW_ONLY
    identify: Callable[[dict[str, Any]], Mapping[str, object]] = dict
    """From the arguments, what the result depends on: a file's digest for its path, say."""
    lasting: Callable[[Store, Ref], bool] = lambda store, ref: True
    local: bool = False
    """Reads the user's files or code, or a clock: it stays on the flow's machine, and runs alone there."""

    def named(self, name: str) -> Self:
        return replace(self, name=name)

    def __call__(self, lineage: Lineage, /, *none: Arguments.args, **arguments: Arguments.kwargs) -> Ref:
        return self.start(lineage, *none, **arguments)()

    def start(self, lineage: Lineage, /, *none: Arguments.args, **arguments: Arguments.kwargs) -> Callable[[], Ref]:
        """Gives a function that waits for the result. With Dask, the step runs meanwhile."""
        run, inputs = lineage.run, self.identify(arguments)
        work = partial(_work, self, run.store.home, run.id, arguments, inputs, step_key(self.name, inputs))
        progress.announce(lineage.task_run_name(self.name))
        if FlowRunContext.get() is None:
            return partial(lineage.add, self.name, work(), None)

        def finish(state: State[str]) -> Ref:
            return lineage.add(self.name, StepRecord.model_validate_json(state.result()), state)

        # The arguments travel inside `work`, where Prefect does not search them for edges and find false ones.
        task: Any = as_task(_call, self.name, lineage, self.function.__doc__ or self.name)
        edges = lineage.upstream(arguments)
        if self.local or not run.job.execution.dask:
            with _this_machine if self.local else nullcontext():
                return partial(finish, task(work, wait_for=edges, return_state=True))
        future = task.submit(work, wait_for=edges)

        def wait() -> Ref:
            future.result()
            return finish(future.state)

        return wait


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


def _call(work: Callable[[], StepRecord]) -> str:
    """As JSON, since Prefect draws an edge for any object that two results share."""
    with hiding_credentials():
        return work().model_dump_json()


def _work(
    step: Step[...], home: Path, maker: str, arguments: dict[str, Any], inputs: Mapping[str, object], key: str
) -> StepRecord:
    if step_key(step.name, inputs) != key:
        raise CalibrantError("A Dask worker has another version of Calibrant or its libraries. Install the same ones.")
    store = ClaimingStore(home)

    def make() -> Ref:
        artifact = step.function(store, **arguments)
        # Or the new content would be recorded under the old content's key.
        if step.local and step_key(step.name, step.identify(arguments)) != key:
            raise CalibrantError(f"A file changed while the step {step.name} was reading it. Run the job again.")
        return artifact

    with returning_memory():
        return perform(store, step.name, inputs, make, maker, step.lasting)
