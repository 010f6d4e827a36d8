"""What follows the gate when a job names a registered model: drift, a new version, and perhaps the alias."""

import hashlib
from contextlib import suppress

from prefect.client.schemas.objects import State

from calibrant import progress
from calibrant.data.split import Splits
from calibrant.errors import CalibrantError, InputError
from calibrant.evaluate.reference import Reference
from calibrant.gate.drift import measure_drift
from calibrant.gate.head_to_head import HeadToHead, comparable_metric, compare_models
from calibrant.gate.promotion import Promotion, decide
from calibrant.graph.signature import signature_of
from calibrant.records import Ref
from calibrant.results import Registration
from calibrant.store.documents import get_table
from calibrant.store.graphs import get_graph
from calibrant.store.locks import locked
from calibrant.store.runs import runs_folder
from calibrant.store.steps import read_step
from calibrant.store.verify import read_run
from calibrant.targets.table import load_target
from calibrant.tasks import quantization
from calibrant.tasks.lineage import Lineage
from calibrant.tasks.run import Run
from calibrant.tasks.step import Step, as_task
from calibrant.tracking.registry import Champion, fetch_model, find_alias, record_decision, register_version
from calibrant.tracking.scheduled_runs import log_drift

# What a serving model's scales were fitted on, by the names of its run's steps.
FITTED = ("check-passes", "plan", "fit")

drift_step = Step("drift", measure_drift)


def report_drift(lineage: Lineage, model: str, target: str) -> None:
    """How much of this run's data the serving model's scales would clip. It is reported, and decides nothing."""
    run, made = lineage.run, lineage.artifacts
    name = run.job.registered_name(model, target)
    if not (name and (champion := _champion(run, name))):
        return
    record = read_run(runs_folder(run.store) / f"{champion.run_id}.json")
    graph, plan, fit = (record and record.artifact(step) for step in FITTED)
    if not (graph and plan and fit and all(map(run.store.is_intact, (graph, plan, fit)))):
        lineage.notes.append(f"Drift is unknown: this home does not hold the scales of version {champion.version}.")
        return
    if (graph, plan) == (made["check-passes"], made["plan"]):
        statistics = made["merge-statistics"]
    elif _inputs(run, graph) == _inputs(run, made["check-passes"]):
        # Another source model has other activations, so the serving one has to see the data itself.
        rows = Splits.get(run.store, made["split"]).statistics
        calibrate = quantization.collect_statistics.named("calibrate-serving")
        statistics = calibrate(lineage, graph=graph, plan=plan, rows=rows, options=run.job.calibration)
    else:
        lineage.notes.append(f"Drift is unknown: version {champion.version} takes other inputs.")
        return
    shares = get_table(run.store, drift_step(lineage, plan=plan, statistics=statistics, fit=fit)).to_pylist()
    share, variable = max(((row["clipped_share"], row["variable"]) for row in shares), default=(0, ""))
    clipped = f"{share:.3%} of {variable!r}, and no more of any other variable" if share else "none of this data"
    lineage.notes.append(f"Drift: the scales of version {champion.version} would clip {clipped}.")


def register(lineage: Lineage, model: str, target: str, *, after: State[None]) -> None:
    """Follows `publish`. A model that failed the gate is not registered, and the alias stays."""
    run = lineage.run
    outcome, name = run.outcomes[model, target], run.job.registered_name(model, target)
    if outcome.mlflow_run_id and (drift := lineage.artifacts.get("drift")):
        run.tracker.call(log_drift, run_id=outcome.mlflow_run_id, drift=drift)
    if not (name and outcome.passed):
        return
    progress.announce(lineage.task_run_name("register"))

    def register_model() -> None:
        """Registers the model, and gives it the alias if it is no worse than the serving one."""
        # MLflow cannot move an alias only if it is where we saw it, so the runs of a home take turns.
        with locked(run.store.root / "promotion.lock"):
            registration = _register(lineage, model, target, name)
        run.outcomes[model, target] = outcome.model_copy(update={"registration": registration})

    state = as_task(register_model, "register", lineage)(wait_for=[after], return_state=True)
    state.result()
    run.published.append(state)


def _register(lineage: Lineage, model: str, target: str, name: str) -> Registration:
    run, outcome, alias = lineage.run, lineage.run.outcomes[model, target], lineage.run.job.registry.alias
    assert outcome.mlflow_run_id and outcome.model_uri
    source = _source_digest(run, outcome.step("load-model").key)
    version = run.tracker.call(
        register_version,
        name=name,
        model_uri=outcome.model_uri,
        run_id=outcome.mlflow_run_id,
        source=source,
        artifact=lineage.artifacts["emit"],
    )
    champion = _champion(run, name)
    if champion is None:
        decision = Promotion(True, "no other version had it")
    elif champion.version == version:
        decision = Promotion(False, "it is the serving model, byte for byte")
    else:
        decision = _challenge(lineage, target, f"models:/{name}/{champion.version}", champion.source == source)
    if decision.promote and _champion(run, name) != champion:
        decision = Promotion(False, "the alias was moved while the two were compared")
    place = "takes" if decision.promote else "keeps" if champion and champion.version == version else "does not take"
    message = f"Version {version} of {name} {place} the alias {alias}: {decision.reason}."
    run.tracker.call(
        record_decision,
        run_id=outcome.mlflow_run_id,
        name=name,
        version=version,
        alias=alias if decision.promote else None,
        message=message,
    )
    return Registration(name=name, version=version, promoted=decision.promote, message=message)


def _challenge(lineage: Lineage, target: str, serving: str, same_source: bool) -> Promotion:
    run, made = lineage.run, lineage.artifacts
    has_metric = comparable_metric(Reference.get(run.store, made["reference"])) is not None
    contest: HeadToHead | None = None
    if has_metric or same_source:
        # The alias may be on a model that is not ONNX at all.
        with suppress(InputError):
            contest = compare_models(
                run.store,
                champion=run.tracker.call(fetch_model, uri=serving),
                challenger=run.store.path(made["emit"]),
                reference=made["reference"],
                runtime=load_target(target).runtime,
                options=run.job.gate,
            )
    return decide(contest, run.job.registry, has_metric=has_metric, same_source=same_source)


def _champion(run: Run, name: str) -> Champion | None:
    return run.tracker.call(find_alias, name=name, alias=run.job.registry.alias)


def _source_digest(run: Run, load_key: str) -> str:
    """Of the user's files, not of the stored graph, which another version of Calibrant may write otherwise."""
    loaded = read_step(run.store.steps / f"{load_key}.json")
    if loaded is None:
        raise CalibrantError("The record of the source model was removed during the run. Run the job again.")
    return hashlib.sha256(" ".join(loaded.inputs["sha256"]).encode()).hexdigest()


def _inputs(run: Run, graph: Ref) -> list[tuple[object, ...]]:
    """Names, types and fixed sizes: what decides whether the same rows can be fed."""
    ports = signature_of(get_graph(run.store, graph)).inputs
    return [(port.name, port.dtype, [isinstance(size, int) and size for size in port.shape or ()]) for port in ports]
