"""The MLflow UI of a home. Runs write to the database themselves, so they do not depend on it."""

import os
from contextlib import AbstractContextManager
from pathlib import Path

from calibrant.servers.children import Child, server_child
from calibrant.tracking.location import home_database, mlflow_folder


def mlflow_server(home: Path, port: int) -> AbstractContextManager[Child]:
    folder = mlflow_folder(home)
    # What `mlflow server` hands to its workers. Its own command would leave them running after `kill -9`.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MLFLOW_")} | {
        "_MLFLOW_SERVER_FILE_STORE": home_database(home),
        "_MLFLOW_SERVER_REGISTRY_STORE": home_database(home),
        "_MLFLOW_SERVER_ARTIFACT_ROOT": (folder / "artifacts").as_uri(),
        "MLFLOW_ENABLE_AI_GATEWAY": "false",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    return server_child("calibrant.servers.mlflow_app", port, folder, environment, str(home))
