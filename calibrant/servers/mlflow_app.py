"""The MLflow UI's process: `python -m calibrant.servers.mlflow_app SOCKET HOME`."""

import sys
from pathlib import Path

from calibrant.imports import quick_imports
from calibrant.servers.loopback import answer_requests, end_with_parent


def main() -> None:
    end_with_parent()
    with quick_imports():
        from mlflow.server.assistant.api import assistant_router
        from mlflow.server.fastapi_app import create_fastapi_app

        from calibrant.tracking.client import connect

        # The assistant runs shell commands for any caller, this server has no password, and no setting turns it off.
        assistant_router.routes.clear()
        app = create_fastapi_app()
        # A new database gets its tables under the lock that runs take.
        connect(Path(sys.argv[2]))
    answer_requests(app)


if __name__ == "__main__":
    main()
