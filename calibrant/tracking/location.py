"""Where MLflow keeps a home's runs. Importing this does not import MLflow."""

import os
from pathlib import Path

from calibrant.errors import redact
from calibrant.store.objects import claim_folder
from calibrant.store.served import served

USUAL_UI = "http://127.0.0.1:5000"


def mlflow_folder(home: Path) -> Path:
    return claim_folder(home.resolve() / "mlflow")


def database_file(home: Path) -> Path:
    return home.resolve() / "mlflow" / "mlflow.db"


def artifacts_folder(home: Path) -> Path:
    return database_file(home).with_name("artifacts")


def sqlite_uri(path: Path) -> str:
    return "sqlite:///" + str(path).replace("%", "%25").replace("?", "%3F")


def home_database(home: Path) -> str:
    return sqlite_uri(database_file(home))


def tracking_uri(home: Path) -> str:
    """May hold credentials: redact it before showing it."""
    return os.environ.get("MLFLOW_TRACKING_URI") or home_database(home)


def registry_uri(home: Path) -> str:
    return os.environ.get("MLFLOW_REGISTRY_URI") or tracking_uri(home)


def run_url(home: Path, experiment: str, run_id: str) -> str | None:
    """The run's page: on the user's server, or where `calibrant serve` shows it or would."""
    uri = tracking_uri(home)
    if uri == home_database(home):
        addresses = served(home)
        uri = (addresses and addresses.mlflow) or USUAL_UI
    return f"{redact(uri).rstrip('/')}/#/experiments/{experiment}/runs/{run_id}" if uri.startswith("http") else None
