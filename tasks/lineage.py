"""The steps that one result has come through."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from prefect import State, allow_failure

from calibrant.records import Ref
from calibrant.results import StepUse
from calibrant.store.objects import REF_PATTERN
from calibrant.store.runs import Artifacts
from calibrant.store.steps import StepRecord
from calibrant.tasks.job_run import JobRun


@dataclass(frozen=True)
class Lineage:
    run: JobRun
    label: str = ""
    """Tells this lineage's task runs from those of the job's other models and targets."""
    done: list[tuple[StepUse, State[Any] | None]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What reading the inputs showed."""
    stages: list[State[Any]] = field(default_factory=list)
    _ancestors: dict[int, set[int]] = field(default_factory=dict)
    """By a state's identity, those of all the task runs that it follows."""

    @property
    def steps(self) -> tuple[StepUse, ...]:
        return tuple(use for use, _ in self.done)

    @property
    def artifacts(self) -> Artifacts:
        return Artifacts.of(self.steps)

    def branch(self, label: str) -> Self:
        """A lineage that shares the steps so far, and goes on by itself."""
        return replace(self, label=label, done=list(self.done), notes=list(self.notes), stages=list(self.stages))

    def task_run_name(self, name: str) -> str:
        return f"{name} ({self.label})" if self.label else name

    def add(self, name: str, record: StepRecord, state: State[Any] | None, parents: Sequence[State[Any]] = ()) -> Ref:
        self._ancestors[id(state)] = set(map(id, parents)) | self._before(parents)
        reused = record.maker != self.run.id
        use = StepUse(
            name=name,
            key=record.key,
            artifact=record.artifact,
            path=self.run.store.path(record.artifact),
            seconds=0 if reused else round(record.seconds, 3),
            reused=reused,
        )
        self.done.append((use, state))
        return use.artifact

    def upstream(self, arguments: object) -> list[State[Any]]:
        """The DAG's edges: the task runs that made the artifacts among the arguments, less those that others imply."""
        states = {id(state): state for ref in _refs_in(arguments) if (state := self._maker_of(ref))}
        implied = self._before(states.values())
        return [state for identity, state in states.items() if identity not in implied]

    def last_stage(self) -> list[Any]:
        """The edge to what comes next, which also follows a gate that failed."""
        return [allow_failure(state) for state in self.stages[-1:]]

    def _before(self, states: Iterable[State[Any]]) -> set[int]:
        return {ancestor for state in states for ancestor in self._ancestors[id(state)]}

    def _maker_of(self, ref: str) -> State[Any] | None:
        # By identity, since a pass with nothing to do returns a reference equal to the one it was given.
        for use, state in self.done:
            if use.artifact is ref:
                return state
        documents = (entry for entry in self.done if entry[0].artifact.endswith(".json"))
        return next((state for use, state in documents if ref in self.run.store.members(use.artifact)), None)


def _refs_in(value: object) -> Iterator[str]:
    if isinstance(value, str) and REF_PATTERN.fullmatch(value.encode(errors="replace")):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _refs_in(item)
