import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import onnx
import psutil
import pytest
from distributed import LocalCluster
from support.flow import calibrant, tiny_model, write_tiny_job

from calibrant.store.locks import locked
from calibrant.store.objects import Store

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


@pytest.fixture
def cluster(tmp_path):
    """The workers are started before any test joins Prefect, so they learn of its server from the flow alone."""
    environment = os.environ | {"PREFECT_HOME": str(tmp_path / "workers")}
    with LocalCluster(n_workers=0, processes=True, silence_logs=50, **LOOPBACK) as scheduler:
        command = [sys.executable, "-P", "-m", "distributed.cli.dask_worker", scheduler.scheduler_address]
        options = ["--no-nanny", "--nthreads=1", "--host=127.0.0.1", "--dashboard-address=127.0.0.1:0"]
        workers = [psutil.Popen(command + options, env=environment, stderr=subprocess.DEVNULL) for _ in range(2)]
        yield scheduler.scheduler_address, workers
        for worker in workers:
            with suppress(psutil.NoSuchProcess):
                worker.kill()
            worker.wait()


def results(command):
    """By model: each step's artifact, but for those that a clock goes into or that only a cluster makes."""
    assert command.code == 0, command.stderr
    apart = ("speed", "verdict", "validate-")
    return [
        {step["name"]: step["artifact"] for step in outcome["steps"] if not step["name"].startswith(apart)}
        for outcome in command.json["outcomes"]
    ]


def worker_waiting_for(lock, workers, running):
    while not running.done():
        for worker in workers:
            if any(file.path == str(lock) for file in worker.open_files()):
                return worker
        time.sleep(0.1)
    pytest.fail(f"No worker came to the step. {running.result().stderr}")


def test_a_cluster_that_loses_a_worker_gives_the_single_machine_result(tmp_path, new_home, cluster, prefect):
    address, workers = cluster
    job = write_tiny_job(tmp_path, model=["model.onnx", "other.onnx"], **{"execution.shard_rows": 32})
    onnx.save(tiny_model(seed=1), tmp_path / "other.onnx")
    alone = calibrant("run", job, "--home", new_home(), "--json")
    assert "calibrate-3" in results(alone)[0]

    # Holding a shard's lock keeps a worker inside that task until it has been killed.
    home = new_home()
    key = next(step["key"] for step in alone.json["steps"] if step["name"] == "calibrate-2")
    lock = Store(home).steps / f"{key}.lock"
    with ThreadPoolExecutor(1) as thread, locked(lock):
        running = thread.submit(calibrant, "run", job, "--home", home, "--set", f"execution.dask={address}", "--json")
        worker_waiting_for(lock, workers, running).kill()

    assert results(running.result()) == results(alone)
    assert not any(step["reused"] for step in running.result().json["steps"])
    assert "validate-2" in {step["name"] for step in running.result().json["steps"]}
