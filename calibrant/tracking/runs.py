"""Opens and closes MLflow runs. These functions run in the tracker's process."""

import json
import os
import re
import socket
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import psutil
import yaml

from calibrant.config.job import Job
from calibrant.errors import redact
from calibrant.results import Outcome
from calibrant.runtime.machine import cpu_features, cpu_name
from calibrant.store.claims import ClaimingStore
from calibrant.store.objects import Store
from calibrant.store.steps import engine_versions
from calibrant.tracking.description import DESCRIPTION_TAG, description, way_to_model
from calibrant.tracking.location import run_url
from calibrant.tracking.logged_models import ModelFile, log_once
from calibrant.tracking.stale import close_stale_runs

if TYPE_CHECKING:
    from mlflow import MlflowClient

LONGEST_VALUE = 5000
LONGEST_NAME = 150
LONGEST_DIGEST = 32
PLAIN_KEY = re.compile(r"\w[\w.-]{0,199}")

unfinished: set[str] = set()


class Opened(NamedTuple):
    """The fields that a run adds to its `Outcome`."""

    mlflow_run_id: str
    run_url: str | None


class Contents(NamedTuple):
    files: Path
    model: ModelFile | None
    digests: dict[str, str]
    datasets: list[tuple[str, Path, str, int]]
    """Each one's name, file, use and number of rows."""
    curves: list[tuple[str, float, int]]


def open_run(
    client: MlflowClient, store: Store, *, name: str, job: Job, tags: dict[str, str | None], started: float
) -> Opened:
    from mlflow.entities import Param

    from calibrant.tracking.client import experiment_id

    close_stale_runs(client, store)
    experiment, settings = experiment_id(client, store.home, job.tracking.experiment), job.model_dump(mode="json")
    tags |= {
        "mlflow.user": psutil.Process().username(),
        "calibrant.job": job.name,
        "calibrant.target": job.target[0],
        "calibrant.host": socket.gethostname(),
        "calibrant.pid": str(os.getppid()),
        "calibrant.started": str(psutil.Process(os.getppid()).create_time()),
        "cpu.name": cpu_name(),
        "cpu.features": cpu_features(),
        **{f"version.{library}": version for library, version in engine_versions().items()},
    }
    texts = {key: _text(value) for key, value in tags.items() if value}
    run_id = client.create_run(experiment, int(started * 1000), texts, name[:LONGEST_NAME]).info.run_id
    unfinished.add(run_id)
    client.log_batch(run_id, params=[Param(key, value) for key, value in _flattened(settings)])
    client.log_text(run_id, redact(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)), "job.yaml")
    client.update_run(run_id, name=f"{'check ' if job.candidate else ''}{name[:LONGEST_NAME]} {run_id[:6]}")
    so_far = Outcome(status="running", model=redact(job.model[0]), target=job.target[0], tracking_uri="")
    describe_run(client, store, run_id=run_id, outcome=so_far)
    return Opened(run_id, run_url(store.home, experiment, run_id))


def close_run(client: MlflowClient, store: Store, *, run_id: str, outcome: Outcome, contents: Contents) -> str | None:
    """Gives the URI of the logged model, if there is one."""
    from mlflow.entities import Metric, RunTag

    tags = {"status": outcome.status, "error": outcome.error} | {f"digest.{k}": v for k, v in contents.digests.items()}
    tags["model_file"] = contents.model.only_file if contents.model else None
    client.log_batch(run_id, tags=[RunTag(f"calibrant.{key}", _text(value)) for key, value in tags.items() if value])
    for dataset in contents.datasets:
        log_dataset(client, run_id, *dataset)
    client.log_artifacts(run_id, str(contents.files))
    run = client.get_run(run_id)
    # A sweep must not take a model between its being found and its being the run's.
    with ClaimingStore(store.home).without_sweeps():
        model_id = log_once(client, store, run, contents.model) if contents.model else None
    now, seconds = int(time.time() * 1000), sum(step.seconds for step in outcome.steps)
    figures = outcome.metrics | {"passed": float(outcome.passed), "seconds": seconds}
    metrics = [Metric(key, value, now, 0, model_id=model_id) for key, value in figures.items()]
    client.log_batch(run_id, metrics=metrics + [Metric(key, value, now, step) for key, value, step in contents.curves])
    outcome = outcome.model_copy(update={"model_uri": model_id and f"models:/{model_id}"})
    describe_run(client, store, run_id=run_id, outcome=outcome)
    if outcome.passed:
        client.log_text(run_id, way_to_model(run, outcome), "model.md")
    else:
        # The list of runs has no other place for the reason.
        reason = ", ".join(dict.fromkeys(check.name for check in outcome.checks if check.is_failure)) or "error"
        client.update_run(run_id, name=f"{run.info.run_name} failed: {reason}"[:250])
    client.set_terminated(run_id, "FINISHED" if outcome.passed else "FAILED")
    unfinished.discard(run_id)
    return outcome.model_uri


def describe_run(client: MlflowClient, store: Store, *, run_id: str, outcome: Outcome) -> None:
    client.set_tag(run_id, DESCRIPTION_TAG, description(client.get_run(run_id), outcome))


def log_dataset(client: MlflowClient, run_id: str, name: str, path: Path, use: str, rows: int) -> None:
    from mlflow.entities import Dataset, DatasetInput, InputTag
    from mlflow.exceptions import MlflowException

    source, profile = json.dumps({"uri": str(path)}), json.dumps({"num_rows": rows})
    dataset = Dataset(name, path.stem[:LONGEST_DIGEST], "local", source, profile=profile)
    inputs = [DatasetInput(dataset, [InputTag("mlflow.data.context", use)])]
    try:
        client.log_inputs(run_id, inputs)
    except MlflowException:
        # MLflow looks for the dataset and then inserts it. If another run came between, it is there now.
        client.log_inputs(run_id, inputs)


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        # A table whose keys MLflow may refuse, as it does the tensor name `x[0]`, is one parameter.
        if isinstance(value, dict) and key != "kinds" and all(map(PLAIN_KEY.fullmatch, value)):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, _text(value[0] if isinstance(value, list) and len(value) == 1 else value)


def _text(value: object) -> str:
    return redact(value if isinstance(value, str) else json.dumps(value))[:LONGEST_VALUE]
