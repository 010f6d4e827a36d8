"""A client of the MLflow store that a home's runs go to."""

from pathlib import Path

import mlflow
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from calibrant.errors import InputError
from calibrant.store.locks import locked
from calibrant.tracking.location import (
    artifacts_folder,
    database_file,
    home_database,
    mlflow_folder,
    sqlite_uri,
    tracking_uri,
)
from calibrant.tracking.relocation import follow_home


def connect(home: Path) -> MlflowClient:
    """Sets the global URI too, which parts of MLflow use in place of the client's."""
    mlflow.set_tracking_uri(tracking_uri(home))
    # A new database gets its tables here, and two runs must not both make them.
    with locked(mlflow_folder(home) / "schema.lock"):
        if tracking_uri(home) == home_database(home) and not database_file(home).exists():
            _create_database(database_file(home))
        follow_home(home)
        return MlflowClient()


def _create_database(path: Path) -> None:
    """Under another name until it is whole: SQLite would keep the half of a migration that a kill interrupted."""
    pending = path.with_name("pending.db")
    for leftover in path.parent.glob(f"{pending.name}*"):
        leftover.unlink()
    MlflowClient(sqlite_uri(pending)).search_experiments()
    pending.replace(path)


def experiment_id(client: MlflowClient, home: Path, name: str) -> str:
    experiment = client.get_experiment_by_name(name)
    if experiment is None:
        # A server chooses where artifacts go. Without one, MLflow would put them in the current folder.
        is_served = client.tracking_uri.startswith(("http", "databricks"))
        try:
            location = None if is_served else artifacts_folder(home).as_uri()
            return str(client.create_experiment(name, location, {"mlflow.experimentKind": "custom_model_development"}))
        except MlflowException:
            experiment = client.get_experiment_by_name(name)
            if experiment is None:
                raise
    if experiment.lifecycle_stage != "active":
        raise InputError(f"The MLflow experiment {name!r} was deleted. Restore it, or set tracking.experiment.")
    return str(experiment.experiment_id)
