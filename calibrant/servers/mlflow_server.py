"""The MLflow UI of a home. Runs write to the database themselves, so they do not depend on it."""

import os
from contextlib import AbstractContextManager
from pathlib import Path

from calibrant.servers.children import Child, server_child
from calibrant.tracking.location import mlflow_folder


def mlflow_server(home: Path, port: int) -> AbstractContextManager[Child]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MLFLOW_")}
    return server_child("calibrant.servers.mlflow_app", port, mlflow_folder(home), environment, str(home.resolve()))
