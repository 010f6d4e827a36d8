"""The MLflow UI's process: `python -m calibrant.servers.mlflow_app SOCKET HOME`.

All that Calibrant uses of MLflow beyond its public API is here. Check it before raising the cap on MLflow's version.
"""

import os
import sys
from pathlib import Path

from calibrant.imports import quick_imports
from calibrant.servers.loopback import answer_requests, end_with_parent
from calibrant.tracking.location import home_database, mlflow_folder


def main() -> None:
    end_with_parent()
    home = Path(sys.argv[2])
    # What `mlflow server` hands to its workers. Its own command would leave them running after `kill -9`.
    os.environ.update(
        _MLFLOW_SERVER_FILE_STORE=home_database(home),
        _MLFLOW_SERVER_REGISTRY_STORE=home_database(home),
        _MLFLOW_SERVER_ARTIFACT_ROOT=(mlflow_folder(home) / "artifacts").as_uri(),
        MLFLOW_ENABLE_AI_GATEWAY="false",
        MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
    )
    with quick_imports():
        from mlflow.server.assistant.api import assistant_router
        from mlflow.server.fastapi_app import create_fastapi_app

        from calibrant.tracking.client import connect

        # The assistant runs shell commands for any caller, this server has no password, and no setting turns it off.
        assistant_router.routes.clear()
        app = create_fastapi_app()
        # A new database gets its tables under the lock that runs take.
        connect(home)
    answer_requests(app)


if __name__ == "__main__":
    main()
