"""Versions and aliases in MLflow's model registry. These functions run in the tracker's process."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.utils.models import get_model_name_and_version

from calibrant.errors import InputError, redact
from calibrant.store.objects import Store
from calibrant.tracking.downloads import onnx_file
from calibrant.tracking.location import tracking_uri
from calibrant.tracking.retention import note_registration

SOURCE_TAG, ARTIFACT_TAG, DECISION_TAG = "calibrant.source", "calibrant.artifact", "calibrant.decision"
# MLflow answers a missing alias with the second code.
NOT_FOUND = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE")


def fetch_model(client: MlflowClient, store: Store, *, uri: str) -> str:
    """The ONNX file that a `models:/` address names at this moment."""
    with _named_in_registry(uri):
        parts = get_model_name_and_version(client, uri)
        # A model that was deleted and registered again counts its versions from 1.
        created = (client.get_model_version if parts[1:] else client.get_logged_model)(*parts).creation_timestamp
    return str(onnx_file(store, "models:/" + "/".join(map(str, parts)), created))


def find_alias(client: MlflowClient, store: Store, *, name: str, alias: str) -> dict[str, Any] | None:
    """The version that holds the alias, as the fields of a `Champion`."""
    try:
        version = client.get_model_version_by_alias(name, alias)
    except MlflowException as error:
        if error.error_code in NOT_FOUND:
            return None
        raise
    return {"version": int(version.version), "run_id": version.run_id, "source": version.tags.get(SOURCE_TAG)}


def register_version(
    client: MlflowClient, store: Store, *, name: str, model_uri: str, run_id: str, source: str, artifact: str
) -> int:
    """Gives the version that holds this model. One that is there already is not registered twice."""
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    for version in _versions(client, f"tags.`{ARTIFACT_TAG}` = '{artifact}' and tags.`{SOURCE_TAG}` = '{source}'"):
        if version.name == name:
            return int(version.version)
    note_registration(store, run_id, redact(tracking_uri(store.home)))
    tags, model_id = {SOURCE_TAG: source, ARTIFACT_TAG: artifact}, model_uri.removeprefix("models:/")
    return int(client.create_model_version(name, model_uri, run_id, tags, model_id=model_id).version)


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
    return [version.run_id for version in _versions(client) if version.run_id]


def _versions(client: MlflowClient, condition: str | None = None) -> Iterator[ModelVersion]:
    page = client.search_model_versions(condition)
    yield from page
    while page.token:
        page = client.search_model_versions(condition, page_token=page.token)
        yield from page


@contextmanager
def _named_in_registry(uri: str) -> Iterator[None]:
    try:
        yield
    except MlflowException as error:
        if error.error_code not in NOT_FOUND and not error.message.startswith(("Not a proper", "No versions")):
            raise
        raise InputError(
            f"MLflow has no model {uri}. Write it as models:/name@alias or models:/name/3, "
            "and check MLFLOW_TRACKING_URI."
        ) from error
