import os
import shutil
from contextlib import closing
from pathlib import Path

import pytest
from support.flow import write_tiny_job

from calibrant.servers.prefect_server import connected, prefect_server
from calibrant.store.objects import Store
from calibrant.tracking.location import mlflow_folder
from calibrant.tracking.process import Tracker
from calibrant.tracking.stale import close_stale_runs

# Tests never reach a developer's own servers or home.
for variable in ("CALIBRANT_HOME", "MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI", "PREFECT_API_URL", "PREFECT_API_KEY"):
    os.environ.pop(variable, None)
os.environ["PREFECT_PROFILES_PATH"] = str(Path(__file__).with_name("no-profiles.toml"))


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "home")


@pytest.fixture(scope="session")
def new_home(tmp_path_factory):
    """Makes empty homes whose MLflow database has its tables: making those takes longer than a tiny run."""
    template = tmp_path_factory.mktemp("template")
    with closing(Tracker(template)) as tracker:
        tracker.call(close_stale_runs)

    def make():
        home = tmp_path_factory.mktemp("home")
        shutil.copy(mlflow_folder(template) / "mlflow.db", mlflow_folder(home))
        return home

    return make


@pytest.fixture
def home(new_home):
    return new_home()


@pytest.fixture(scope="session")
def join_prefect(tmp_path_factory):
    """One real server for all tests. In `with join_prefect():`, this process and its children are its clients."""
    home = tmp_path_factory.mktemp("prefect")
    with prefect_server(home) as server:
        yield lambda: connected(home, server.url)


@pytest.fixture
def prefect(join_prefect):
    with join_prefect():
        yield


@pytest.fixture(scope="session")
def tiny_run(join_prefect, new_home, tmp_path_factory):
    """The job and the result of one passed run, for tests that only read them."""
    from calibrant.config.loading import load_job
    from calibrant.flows.launch import launch

    job = load_job(write_tiny_job(tmp_path_factory.mktemp("tiny"), home=new_home(), out="int8.onnx"))
    with join_prefect():
        return job, launch(job)


@pytest.fixture(scope="session")
def judged(join_prefect, new_home, tmp_path_factory):
    """A home, and the results of a passed run `good` and a later failed run `bad` in it. Not to be changed."""
    from support.judged import judged_runs

    home = new_home()
    with join_prefect():
        return home, *judged_runs(tmp_path_factory.mktemp("judged"), home)
