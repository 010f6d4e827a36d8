"""Walks the DAG without doing anything, to list its steps."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from calibrant.config.job import Job
from calibrant.flows import dag
from calibrant.targets.pass_lists import pass_lists


@dataclass(frozen=True)
class _StandIn:
    """For `Steps`, for each step, and for whatever a step gives. Only a call of a step is noted."""

    called: list[str]
    step: str | None = None

    def stage(self, title: str, work: Callable[[], object]) -> object:
        return work()

    def __getattr__(self, attribute: str) -> _StandIn:
        return _StandIn(self.called, self.step or attribute.replace("_", "-"))

    def __call__(self, name: str | None = None, /, **arguments: object) -> _StandIn:
        if self.step:
            self.called.append(name or self.step)
        return _StandIn([])


def step_names(job: Job) -> dict[str, list[str]]:
    """One model's steps in order, for each target. Data of many rows adds shards of `calibrate`."""
    names: dict[str, list[str]] = {target: [] for target in job.target}
    for passes, targets in pass_lists(job).items():
        for target in targets:
            steps: Any = _StandIn(names[target.name])
            inputs = dag.read_inputs(steps, job, job.model[0])
            if isinstance(inputs, dag.Candidate):
                dag.check(steps, job, inputs, target)
            else:
                dag.reach_verdict(steps, job, dag.calibrate(steps, job, inputs, passes), target, retry=False)
    return names
