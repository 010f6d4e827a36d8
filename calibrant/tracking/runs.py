"""Opens and closes MLflow runs. These functions run in the tracker's process."""

import json
import os
import socket
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import yaml
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag

from calibrant.errors import redact
from calibrant.results import Outcome
from calibrant.store.steps import engine_versions
from calibrant.store.store import Store
from calibrant.tracking import contents
from calibrant.tracking.client import experiment_id
from calibrant.tracking.location import run_url
from calibrant.tracking.machine import cpu_features, cpu_name
from calibrant.tracking.onnx_flavor import log_model
from calibrant.tracking.stale import close_stale_runs

LONGEST_VALUE = 5000

unfinished: set[str] = set()


def open_run(
    client: MlflowClient, store: Store, *, name: str, settings: dict[str, Any], tags: dict[str, str], started: float
) -> dict[str, str]:
    """Gives the fields that the run adds to its `Outcome`."""
    close_stale_runs(client, store)
    experiment = experiment_id(client, store.home, settings["tracking"]["experiment"])
    tags |= {
        "calibrant.job": settings["name"],
        "calibrant.target": settings["target"][0],
        "calibrant.host": socket.gethostname(),
        "calibrant.pid": str(os.getppid()),
        "calibrant.started": str(psutil.Process(os.getppid()).create_time()),
        "cpu.name": cpu_name(),
        "cpu.features": cpu_features(),
        **{f"version.{library}": version for library, version in engine_versions().items()},
    }
    tags = {key: _text(value) for key, value in tags.items() if value}
    run_id = client.create_run(experiment, int(started * 1000), tags, name).info.run_id
    unfinished.add(run_id)
    client.log_batch(run_id, params=[Param(key, value) for key, value in _flattened(settings)])
    client.log_text(run_id, redact(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)), "job.yaml")
    return {"mlflow_run_id": run_id, "run_url": run_url(store.home, experiment, run_id)}


def close_run(client: MlflowClient, store: Store, *, outcome: dict[str, Any]) -> str | None:
    """Logs what the run made. Gives the logged model's URI if it passed."""
    ended = Outcome.model_validate(outcome)
    run_id, model_id, now = str(ended.mlflow_run_id), None, int(time.time() * 1000)
    made = {step.name: step.artifact for step in ended.steps}
    tags = {"calibrant.status": ended.status, "calibrant.error": ended.error, **contents.digests(made)}
    client.log_batch(run_id, tags=[RunTag(key, _text(value)) for key, value in tags.items() if value])
    if datasets := contents.datasets(store, made):
        client.log_inputs(run_id, datasets)
    with TemporaryDirectory(dir=store.scratch) as folder:
        contents.write_files(store, ended, Path(folder, "run"))
        client.log_artifacts(run_id, str(Path(folder, "run")))
        if ended.passed:
            model_tags = {"calibrant.target": ended.target}
            model_id = log_model(client, store, run_id, made["emit"], model_tags, Path(folder, "model"))
    figures = ended.metrics | {"passed": float(ended.passed), "seconds": sum(step.seconds for step in ended.steps)}
    metrics = [Metric(key, value, now, 0, model_id=model_id) for key, value in figures.items()]
    client.log_batch(run_id, metrics=metrics)
    client.set_terminated(run_id, "FINISHED" if ended.passed else "FAILED")
    unfinished.discard(run_id)
    return model_id and f"models:/{model_id}"


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        # The keys of `kinds` are tensor names, which MLflow may refuse.
        if isinstance(value, dict) and key != "kinds":
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, _text(value[0] if isinstance(value, list) and len(value) == 1 else value)


def _text(value: object) -> str:
    return redact(value if isinstance(value, str) else json.dumps(value))[:LONGEST_VALUE]
