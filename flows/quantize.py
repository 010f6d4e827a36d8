"""The main flow: the DAG for each model and target, then publishing."""

from typing import Any

from prefect import State, flow

from calibrant.config.job import Job
from calibrant.errors import CalibrantError, hiding_credentials
from calibrant.flows import dag
from calibrant.flows.cluster import for_each_model
from calibrant.flows.ending import completed, failed, naming_its_ending
from calibrant.results import Result
from calibrant.targets.pass_lists import pass_lists
from calibrant.targets.table import load_target
from calibrant.tasks import publishing, registering
from calibrant.tasks.job_run import JobRun, open_job_run
from calibrant.tasks.lineage import Lineage
from calibrant.tasks.steps import Steps
from calibrant.tasks.summary import summarize, update_summary
from calibrant.tasks.tracked_run import TrackedRuns


def run_job(job: Job) -> Result:
    """Quantizes each model for each target. A failed gate is raised, so the flow run fails too."""
    with hiding_credentials(), open_job_run(job) as run:
        try:
            try:
                for_each_model(run, quantize_model)
                registering.register_all(run)
            finally:
                # Before the files, so that a Prefect server that has gone fails the run while `out` is as it was.
                summary = summarize(run)
            run.require_passed()
            publishing.write_outputs(run)
            if summary and job.out:
                update_summary(run, summary)
        except Exception as error:
            raise run.failure(error) from error
        return run.result()


def quantize_flow(job: Job) -> Result:
    """The job is no parameter of the flow run: Prefect would store it, with any credentials in its addresses."""
    ends: list[Result | CalibrantError] = []

    @naming_its_ending
    @flow(name="calibrant", flow_run_name=lambda: job.name, description=run_job.__doc__, persist_result=False)
    def run() -> State[Any]:
        try:
            ends.append(result := run_job(job))
        except CalibrantError as error:
            ends.append(error)
            return failed(error)
        return completed(result)

    state = run(return_state=True)
    if not ends:
        state.result()
    if isinstance(ends[0], CalibrantError):
        raise ends[0]
    return ends[0]


def quantize_model(run: JobRun, model: str) -> None:
    job = run.job
    shared = Lineage(run, job.title_of(model) if len(job.model) > 1 else "")
    with TrackedRuns(shared, model) as tracked:
        inputs = dag.read_inputs(Steps(shared), job, model)
        if isinstance(inputs, dag.Candidate):
            for name in job.target:
                lineage = tracked.branch(name)
                dag.check(Steps(lineage), job, inputs, load_target(name))
                registering.register(lineage, model, name, after=tracked.publish(name))
            return
        for passes, targets in pass_lists(job).items():
            calibrated = dag.calibrate(Steps(tracked.branch(*(each.name for each in targets))), job, inputs, passes)
            for target in targets:
                lineage = tracked.branch(target.name)
                dag.reach_verdict(Steps(lineage), job, calibrated, target)
                registering.report_drift(lineage, model, target.name)
                registering.register(lineage, model, target.name, after=tracked.publish(target.name))


def read_ahead(run: JobRun) -> list[dag.Inputs]:
    """Outside a flow, so bad input never waits for Prefect's server. The tasks adopt the results."""
    return [dag.read_inputs(Steps(Lineage(run)), run.job, model) for model in run.job.model]
