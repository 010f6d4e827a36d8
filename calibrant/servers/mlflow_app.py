"""The MLflow UI's process: `python -m calibrant.servers.mlflow_app SOCKET HOME`.

All that Calibrant uses of MLflow beyond its public API is here. Check it before raising the cap on MLflow's version.
"""

import os
import re
import sys
from io import BytesIO
from pathlib import Path

from calibrant.imports import quick_imports
from calibrant.servers.loopback import answer_requests, end_with_parent
from calibrant.servers.prefect_server import secret_file
from calibrant.tracking.location import artifacts_folder, home_database

PROXIED = "mlflow-artifacts:"
# The UI has routes of its own, which fetch artifacts for it.
CLIENT_API = re.compile(r"/api/\d\.0/mlflow/")
# The panel of the assistant, which is off, would push a run's description below the fold.
LANDING = """<script>
localStorage["mlflow.workflowType_v1"] ??= '"machine_learning"';
localStorage["mlflow.assistant.fab.autoOpenedOnFirstLoad_v1"] = true;
if (!location.hash) history.replaceState(null, "", "#/experiments%s");
</script></head>"""


def main() -> None:
    end_with_parent()
    home = Path(sys.argv[2])
    artifacts = artifacts_folder(home).as_uri()
    # What `mlflow server` hands to its workers. Its own command would leave them running after `kill -9`.
    os.environ.update(
        _MLFLOW_SERVER_FILE_STORE=home_database(home),
        _MLFLOW_SERVER_REGISTRY_STORE=home_database(home),
        _MLFLOW_SERVER_ARTIFACT_ROOT=artifacts,
        _MLFLOW_SERVER_ARTIFACT_DESTINATION=artifacts,
        _MLFLOW_SERVER_SERVE_ARTIFACTS="true",
        MLFLOW_ENABLE_AI_GATEWAY="false",
        MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
    )
    with quick_imports():
        from mlflow.server.assistant.api import assistant_router
        from mlflow.server.fastapi_app import create_fastapi_app

        from calibrant.tracking.client import connect

        # The assistant runs shell commands for its callers, and no setting turns it off.
        assistant_router.routes.clear()
        _serve_artifacts(artifacts)
        _open_on_runs()
        app = create_fastapi_app()
        # A new database gets its tables under the lock that runs take.
        connect(home)
    answer_requests(app, secret_file(home).read_text().strip())


def _serve_artifacts(artifacts: str) -> None:
    """The database has paths, for those who open it. A client behind a tunnel needs names that this server serves."""
    from flask import Response, request
    from mlflow.server import app

    def renamed(document: bytes, old: str, new: str) -> bytes:
        return re.sub(f'"{re.escape(old)}(?:/|(?="))'.encode(), f'"{new}/'.encode(), document)

    @app.before_request
    def as_paths() -> None:
        if CLIENT_API.match(request.path) and request.is_json:
            request.stream = BytesIO(renamed(request.stream.read(), PROXIED, artifacts))

    @app.after_request
    def as_served(response: Response) -> Response:
        if CLIENT_API.match(request.path) and response.is_json and not response.is_streamed:
            response.set_data(renamed(response.get_data(), artifacts, PROXIED))
        return response


def _open_on_runs() -> None:
    """By itself the UI opens on traces, of which a home has none. The bare address shows the latest runs."""
    from mlflow import MlflowClient
    from mlflow.server import app

    page = Path(app.static_folder or "", "index.html").read_text(encoding="utf-8")

    def index() -> str:
        client = MlflowClient()
        latest = client.search_runs([each.experiment_id for each in client.search_experiments()], max_results=1)
        return page.replace("</head>", LANDING % (f"/{int(latest[0].info.experiment_id)}/runs" if latest else ""))

    app.view_functions["serve"] = index


if __name__ == "__main__":
    main()
