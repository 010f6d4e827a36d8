"""`calibrant serve` as a process of its own, and ways to watch processes."""

import subprocess
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
from mlflow import MlflowClient
from support.flow import command_line

from calibrant.servers.prefect_server import secret_file
from calibrant.store.served import Served, served
from calibrant.tracking.location import home_database


def eventually(condition, seconds=300, pause=0.2):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(pause)
    return found


def all_ended(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                return False
    return True


def mlflow_of(home):
    return MlflowClient(home_database(home), home_database(home))


def mlflow_runs(home):
    """Oldest first."""
    client = mlflow_of(home)
    return client.search_runs([each.experiment_id for each in client.search_experiments()])[::-1]


@dataclass(frozen=True)
class Service:
    home: Path
    process: psutil.Popen
    log: Path
    addresses: Served

    @property
    def secret(self):
        return secret_file(self.home).read_text()

    def ask(self, path, **body):
        auth = tuple(self.secret.split(":"))
        answer = httpx.post(f"{self.addresses.prefect}/api/{path}", json=body, auth=auth, timeout=120, trust_env=False)
        return answer.raise_for_status().json()

    def deployments(self):
        return self.ask("deployments/filter")

    def runs(self, name):
        """Those of one deployment that have begun, oldest first."""
        begun = {"state": {"type": {"not_any_": ["SCHEDULED"]}}}
        return self.ask(
            "flow_runs/filter", deployments={"name": {"any_": [name]}}, flow_runs=begun, sort="START_TIME_ASC"
        )


@contextmanager
def serve(home, *arguments, env=None):
    log = home / "serve.log"
    with log.open("w") as output:
        command = command_line("serve", *arguments, "--home", home, "--prefect-port", 0, "--mlflow-port", 0)
        process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=env)
    try:
        eventually(lambda: served(home) or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        yield Service(home, process, log, served(home))
    finally:
        if process.poll() is None:
            process.terminate()
        process.wait(120)
