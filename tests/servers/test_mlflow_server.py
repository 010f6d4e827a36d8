import shutil
from contextlib import closing

import httpx
import mlflow
from support.flow import CLASSES, tiny_samples

from calibrant.servers.mlflow_server import mlflow_server
from calibrant.servers.prefect_server import secret_file
from calibrant.tracking.process import Tracker
from calibrant.tracking.registry import fetch_model


def test_a_client_with_the_login_needs_only_the_servers_port(tiny_run, tmp_path, monkeypatch):
    job, result = tiny_run
    home = shutil.copytree(job.home, tmp_path / "a copy")
    with mlflow_server(home, 0) as server, httpx.Client(base_url=server.url, trust_env=False, timeout=300) as http:
        assert http.get("/health").status_code == 200
        for path in ("/", "/api/2.0/mlflow-artifacts/artifacts", "/ajax-api/2.0/mlflow/runs/get", "/get-artifact"):
            assert http.get(path).status_code == http.get(path, auth=("calibrant", "guess")).status_code == 401
        assert http.get("/").headers["WWW-Authenticate"].startswith("Basic")

        user, password = secret_file(home).read_text().split(":")
        with monkeypatch.context() as patch:
            for name, value in {"URI": server.url, "USERNAME": user, "PASSWORD": password}.items():
                patch.setenv(f"MLFLOW_TRACKING_{name}", value)
            patch.setenv("no_proxy", "127.0.0.1")
            client = mlflow.MlflowClient()
            source = client.get_logged_model(result.model_uri.removeprefix("models:/"))
            client.create_registered_model("tiny")
            client.create_model_version("tiny", source.artifact_location, model_id=source.model_id)
            assert client.get_model_version_download_uri("tiny", "1").startswith("mlflow-artifacts:/models/")
            assert mlflow.pyfunc.load_model("models:/tiny/1").predict(tiny_samples(3))["logits"].shape == (3, CLASSES)
            assert "<html" in mlflow.artifacts.load_text(f"runs:/{result.mlflow_run_id}/report.html")
    # What was registered through the server is there for those who open the database.
    with closing(Tracker(home)) as tracker:
        assert tracker.call(fetch_model, uri="models:/tiny/1").read_bytes() == job.out.read_bytes()
