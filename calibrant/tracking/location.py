"""Where MLflow keeps a home's runs. Importing this does not import MLflow."""

import os
from pathlib import Path

from calibrant.store.store import claim_folder


def mlflow_folder(home: Path) -> Path:
    return claim_folder(home.resolve() / "mlflow")


def home_database(home: Path) -> str:
    path = str(home.resolve() / "mlflow" / "mlflow.db")
    return "sqlite:///" + path.replace("%", "%25").replace("?", "%3F")


def tracking_uri(home: Path) -> str:
    """May hold credentials: redact it before showing it."""
    return os.environ.get("MLFLOW_TRACKING_URI") or home_database(home)
