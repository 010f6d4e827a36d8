"""Versions and aliases in MLflow's model registry. These functions run in the tracker's process."""

import json
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from calibrant.errors import InputError, redact
from calibrant.report.headline import headline
from calibrant.results import Champion
from calibrant.store.objects import Store
from calibrant.tracking.client_calls import all_pages, ignoring
from calibrant.tracking.location import registry_uri
from calibrant.tracking.relocation import registrations_folder

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities.model_registry import ModelVersion

SOURCE_TAG, ARTIFACT_TAG, DECISION_TAG = "calibrant.source", "calibrant.artifact", "calibrant.decision"
VERSIONS_TAG = "mlflow.modelVersions"
# MLflow answers a missing alias with the second code.
NOT_FOUND = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE")


def fetch_model(client: MlflowClient, store: Store, *, uri: str) -> Path:
    """The ONNX file that a `models:/` address names at this moment."""
    from calibrant.tracking.downloads import onnx_file

    found: list[ModelVersion] = []
    with ignoring(*NOT_FOUND):
        match uri.removeprefix("models:/").split("/"):
            case [name, number] if number.isdecimal():
                found = [client.get_model_version(name, number)]
            case [name, stage] if stage:
                found = client.get_latest_versions(name, None if stage.lower() == "latest" else [stage])
            case [aliased] if "@" in aliased:
                found = [client.get_model_version_by_alias(*aliased.rsplit("@", 1))]
            case [model_id] if model_id:
                return onnx_file(store, uri, client.get_logged_model(model_id).creation_timestamp)
    if not found:
        raise InputError(
            f"MLflow has no model {uri}. Write it as models:/name@alias or models:/name/3, "
            "and check MLFLOW_TRACKING_URI."
        )
    newest = max(found, key=lambda version: int(version.version))
    # A model that was deleted and registered again counts its versions from 1.
    return onnx_file(store, f"models:/{newest.name}/{newest.version}", newest.creation_timestamp)


def find_alias(client: MlflowClient, store: Store, *, name: str, alias: str) -> Champion | None:
    with ignoring(*NOT_FOUND):
        version = client.get_model_version_by_alias(name, alias)
        return Champion(int(version.version), version.run_id, version.tags.get(SOURCE_TAG))
    return None


def register_version(
    client: MlflowClient, store: Store, *, name: str, model_uri: str, run_id: str, source: str, artifact: str
) -> int:
    """Gives the version that holds this model. One that is there already is not registered twice."""
    with ignoring("RESOURCE_ALREADY_EXISTS"):
        client.create_registered_model(name)
    condition = f"tags.`{ARTIFACT_TAG}` = '{artifact}' and tags.`{SOURCE_TAG}` = '{source}'"
    for version in all_pages(partial(client.search_model_versions, condition)):
        if version.name == name:
            return int(version.version)
    note_registration(store, run_id, redact(registry_uri(store.home)))
    tags, model_id = {SOURCE_TAG: source, ARTIFACT_TAG: artifact}, model_uri.removeprefix("models:/")
    # The table of versions cuts a description short, and shows each tag on a line.
    figures = headline(client.get_run(run_id).data.metrics)
    text = " · ".join(map(" ".join, figures.items()))
    version = client.create_model_version(name, model_uri, run_id, figures | tags, description=text, model_id=model_id)
    _show_on_model(client, model_id, version)
    return int(version.version)


def record_decision(
    client: MlflowClient, store: Store, *, run_id: str, name: str, version: int, alias: str | None, message: str
) -> None:
    """Moves the alias, if one is given, and says why on the run and on a version that is new."""
    if alias:
        client.set_registered_model_alias(name, alias, str(version))
    client.set_tag(run_id, "calibrant.registered", f"models:/{name}/{version}")
    client.set_tag(run_id, DECISION_TAG, message)
    if alias or DECISION_TAG not in client.get_model_version(name, str(version)).tags:
        client.set_model_version_tag(name, str(version), DECISION_TAG, message)


def registered_runs(client: MlflowClient, store: Store) -> list[str]:
    """Versions that were registered by hand count too."""
    return [version.run_id for version in all_pages(client.search_model_versions) if version.run_id]


def note_registration(store: Store, run_id: str, registry: str) -> None:
    registrations_folder(store.home).mkdir(exist_ok=True)
    (registrations_folder(store.home) / run_id).write_text(registry)


def _show_on_model(client: MlflowClient, model_id: str, version: ModelVersion) -> None:
    """A model's page knows its versions by this tag alone, as `mlflow.register_model` writes it."""
    listed = json.loads(client.get_logged_model(model_id).tags.get(VERSIONS_TAG, "[]"))
    listed.append({"name": version.name, "version": version.version})
    client.set_logged_model_tags(model_id, {VERSIONS_TAG: json.dumps(listed)})
