"""What follows the gate when a job names a registered model: drift, a new version, and perhaps the alias."""

from prefect import State

from calibrant import progress
from calibrant.data.split import Splits
from calibrant.gate.drift import UnknownDrift, drift_note, serving_scales
from calibrant.gate.promotion import Challenger, source_digest
from calibrant.results import Outcome, Registration
from calibrant.store.locks import locked
from calibrant.store.runs import Artifacts
from calibrant.targets.table import load_target
from calibrant.tasks.job_run import JobRun
from calibrant.tasks.lineage import Lineage
from calibrant.tasks.prefect_task import as_task
from calibrant.tasks.steps import Steps
from calibrant.tracking.registry import fetch_model, find_alias, record_decision, register_version
from calibrant.tracking.scheduled_runs import log_drift


def report_drift(lineage: Lineage, model: str, target: str) -> None:
    """How much of this run's data the serving model's scales would clip. It is reported, and decides nothing."""
    run, made, steps = lineage.run, lineage.artifacts, Steps(lineage)
    name = run.job.registered_name(model, target)
    if not (name and (champion := run.tracker.call(find_alias, name=name, alias=run.job.registry.alias))):
        return
    assert made.split and made.check_passes and made.merge_statistics
    try:
        graph, plan, fit = serving_scales(run.store, champion, made.check_passes)
    except UnknownDrift as reason:
        lineage.notes.append(f"Drift is unknown: {reason}.")
        return
    statistics = made.merge_statistics
    if (graph, plan) != (made.check_passes, made.plan):
        # Another source model has other activations, so the serving one has to see the data itself.
        rows = Splits.get(run.store, made.split).statistics
        statistics = steps.calibrate_serving(graph=graph, plan=plan, rows=rows, options=run.job.calibration)
    lineage.notes.append(drift_note(run.store, champion, steps.drift(plan=plan, statistics=statistics, fit=fit)))


def register(lineage: Lineage, model: str, target: str, *, after: State[None]) -> None:
    """Follows `publish`, and leaves a passed model to `register_all`."""
    run = lineage.run
    outcome, name = run.outcomes[model, target], run.job.registered_name(model, target)
    if outcome.mlflow_run_id and (drift := lineage.artifacts.drift):
        run.tracker.call(log_drift, run_id=outcome.mlflow_run_id, drift=drift)
    if not (name and outcome.passed):
        return

    def register_model() -> None:
        """Registers the model, and gives it the alias if it is no worse than the serving one."""
        # MLflow cannot move an alias only if it is where we saw it, so the runs of a home take turns.
        with locked(run.store.root / "promotion.lock"):
            registration = _register(run, outcome, name)
        run.outcomes[model, target] = outcome.model_copy(update={"registration": registration})

    def start() -> None:
        progress.announce(lineage.task_run_name("register"))
        state = as_task(register_model, "register", lineage)(wait_for=[after], return_state=True)
        state.result()
        run.published[:] = [state if each is after else each for each in run.published]

    run.registrations[model, target] = start


def register_all(run: JobRun) -> None:
    """Like its files, a job's models go into service together or not at all."""
    is_passed = run.result().passed
    for pair, start in run.registrations.items():
        if is_passed:
            start()
        else:
            notes = (*run.outcomes[pair].notes, "It is not registered, as another model or target of the job failed.")
            run.outcomes[pair] = run.outcomes[pair].model_copy(update={"notes": notes})


def _register(run: JobRun, outcome: Outcome, name: str) -> Registration:
    made, run_id, alias = Artifacts.of(outcome.steps), outcome.mlflow_run_id, run.job.registry.alias
    assert run_id and outcome.model_uri and made.emit and made.reference
    source = source_digest(run.store, outcome.steps[0])
    version = run.tracker.call(
        register_version, name=name, model_uri=outcome.model_uri, run_id=run_id, source=source, artifact=made.emit
    )
    challenger = Challenger(name, version, source, made.emit, made.reference, load_target(outcome.target))
    registration = challenger.seek_alias(
        run.store,
        run.job,
        find_champion=lambda: run.tracker.call(find_alias, name=name, alias=alias),
        fetch=lambda uri: run.tracker.call(fetch_model, uri=uri),
    )
    moved = alias if registration.promoted else None
    run.tracker.call(
        record_decision, run_id=run_id, name=name, version=version, alias=moved, message=registration.message
    )
    return registration
