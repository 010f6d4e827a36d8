"""Kills, crowds, a full disk and outages, each met by the real command."""

import json
import os
import random
import shutil
import subprocess
from contextlib import suppress

import numpy as np
import onnx
import psutil
import pytest
from support.flow import calibrant, command_line, tiny_model, tiny_samples, write_tiny_job
from support.serving import all_ended, eventually, mlflow_of, mlflow_runs

from calibrant import progress
from calibrant.config.loading import load_job
from calibrant.errors import CalibrantError
from calibrant.flows.quantize import read_ahead
from calibrant.servers.mlflow_server import mlflow_server
from calibrant.servers.prefect_server import secret_file
from calibrant.store.claims import ClaimingStore
from calibrant.store.steps import all_steps
from calibrant.store.verify import verify_store
from calibrant.tasks.job_run import open_job_run

# Each round kills one job up to four times, and then lets it finish. Raise it for a long trial.
KILL_ROUNDS = int(os.environ.get("CALIBRANT_TEST_KILL_ROUNDS", "1"))
PASSWORD = "hunter2-s3cret"


@pytest.fixture
def expected(tiny_run):
    return tiny_run[1].out.read_bytes()


def start(job, home, *arguments, env=None):
    command = command_line("run", job, "--home", home, "--json", *arguments)
    return psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=env)


def steps_done(home):
    return len([*home.glob("store/steps/*.json")])


def assert_sound(home):
    found = verify_store(ClaimingStore(home))
    assert (found.damaged, found.missing) == ([], [])
    assert "RUNNING" not in {run.info.status for run in mlflow_runs(home)}


def kill_when(process, moment, delay, *, with_children):
    """Tells whether the process was still there to be killed."""
    with suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
        eventually(lambda: moment() or process.poll() is not None, pause=0.01)
        process.wait(delay)
    if process.poll() is not None:
        return False
    children = process.children(recursive=True)
    for victim in [process, *children * with_children]:
        with suppress(psutil.NoSuchProcess):
            victim.kill()
    process.communicate()
    eventually(lambda: all_ended(children), 120)
    return True


@pytest.mark.parametrize("seed", range(KILL_ROUNDS))
def test_a_job_killed_again_and_again_resumes_to_the_same_bytes(tmp_path, tiny_run, expected, seed):
    home, out, chance = tmp_path / "home", tmp_path / "int8.onnx", random.Random(seed)
    job, total = write_tiny_job(tmp_path, out=out, registry="net"), len(tiny_run[1].steps)
    middle = chance.randrange(6, total - 4)
    moments = [
        (lambda: any(home.glob("*/*.db")), 2),
        (lambda: steps_done(home) >= middle, 0.05),
        (lambda: steps_done(home) >= total - 1, 0.5),
        (lambda: any(home.glob("store/registered/*")), 0.2),
    ]
    kills = 0
    for moment, longest in moments:
        with_children = chance.random() < 0.5
        kills += kill_when(start(job, home), moment, chance.uniform(0, longest), with_children=with_children)
        assert not out.exists() or out.read_bytes() == expected
    print(f"kills: {kills}")

    resumed = calibrant("run", job, "--home", home, "--json")
    assert (resumed.code, kills >= 2) == (0, True), resumed.stderr
    assert all(step["reused"] for step in resumed.json["steps"] if step["name"] != "drift")
    assert out.read_bytes() == expected
    assert [int(version.version) for version in mlflow_of(home).search_model_versions()] == [1]
    assert mlflow_of(home).get_model_version_by_alias("net", "champion")
    assert_sound(home)


def test_four_runs_at_once_on_a_fresh_home_all_finish(tmp_path, expected):
    home, job = tmp_path / "home", write_tiny_job(tmp_path, registry="net")
    crowd = [start(job, home, "--out", tmp_path / f"{index}.onnx") for index in range(4)]
    results = [json.loads(process.communicate()[0]) for process in crowd]
    assert [(result["status"], result.get("error")) for result in results] == [("passed", None)] * 4
    assert {(tmp_path / f"{index}.onnx").read_bytes() for index in range(4)} == {expected}
    assert sum(not step["reused"] for result in results for step in result["steps"] if step["name"] == "emit") == 1
    assert sorted(result["registration"]["promoted"] for result in results) == [False, False, False, True]
    assert_sound(home)


def test_verify_finds_damage_and_a_run_rebuilds_it(tmp_path, tiny_run, expected, prefect):
    job, result = tiny_run
    home, store = tmp_path / "home", ClaimingStore(job.home)
    shutil.copytree(store.root, home / "store")
    shutil.copytree(job.home / "mlflow", home / "mlflow")
    victim = home / "store" / "objects" / min(store.members(result.step("load-model").artifact))
    emitted = home / "store" / "objects" / result.step("emit").artifact
    for path in (victim, emitted):
        path.chmod(0o644)
        path.write_bytes(path.read_bytes()[::-1])

    damaged = calibrant("verify", "--home", home, "--json")
    assert (damaged.code, set(damaged.json["damaged"])) == (1, {str(victim), str(emitted)})
    again = calibrant("run", write_tiny_job(tmp_path, out="int8.onnx"), "--home", home, "--json")
    assert [step["name"] for step in again.json["steps"] if not step["reused"]] == ["load-model", "emit"]
    assert (tmp_path / "int8.onnx").read_bytes() == expected
    assert calibrant("verify", "--home", home).code == 0


@pytest.mark.parametrize("step", ["load-model", "load-data"])
def test_a_file_that_changes_after_it_was_hashed_is_not_recorded_under_the_old_hash(tmp_path, home, step):
    job = load_job(write_tiny_job(tmp_path, home=home))

    def replace_files(title, done, total):
        if title == step:
            onnx.save(tiny_model(1), tmp_path / "model.onnx")
            np.savez(tmp_path / "data.npz", **tiny_samples(seed=1))

    progress.listeners.append(replace_files)
    try:
        with open_job_run(job) as run, pytest.raises(CalibrantError, match="changed while"):
            read_ahead(run)
    finally:
        progress.listeners.remove(replace_files)
    assert step not in {record.name for record in all_steps(run.store)}


def test_a_full_disk_is_one_message_and_finished_steps_are_kept(tmp_path, home, expected, prefect):
    private_mount = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*private_mount, "true"]).returncode:
        pytest.skip("needs a small file system of its own")
    job = write_tiny_job(tmp_path, out="int8.onnx", home=home)
    script = """
        store=$1; shift
        mkdir "$store" && mount -t tmpfs -o size=256k none "$store" || exit
        "$@" > full.json 2> full.txt
        test -e int8.onnx && exit 9
        mount -o remount,size=64m "$store" && "$@" > roomy.json
    """
    command = [*private_mount, "sh", "-c", script, "sh", home / "store", *command_line("run", job, "--json")]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=600)
    full, roomy = (json.loads((tmp_path / f"{name}.json").read_text()) for name in ("full", "roomy"))
    assert "The disk is full" in full["error"]
    assert "Traceback" not in (tmp_path / "full.txt").read_text()
    assert {step["reused"] for step in roomy["steps"]} == {True, False}
    assert (tmp_path / "int8.onnx").read_bytes() == expected


def test_an_mlflow_outage_keeps_the_work_and_no_password_is_written_anywhere(tmp_path, new_home, expected):
    home, remote, job = tmp_path / "home", new_home(), write_tiny_job(tmp_path, out="int8.onnx", registry="net")
    secret_file(remote).write_text(f"ann:{PASSWORD}")
    with mlflow_server(remote, 0) as server:
        server.wait_until_ready()
    address = server.url.replace("//", f"//ann:{PASSWORD}@")
    environment = os.environ | {"MLFLOW_TRACKING_URI": address, "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}

    down = calibrant("run", job, "--home", home, "--json", env=environment)
    assert (down.code, f"MLflow at {server.url} failed" in down.json["error"]) == (1, True)
    assert not (tmp_path / "int8.onnx").exists()
    with mlflow_server(remote, int(server.url.rpartition(":")[2])):
        back = calibrant("run", job, "--home", home, "--json", env=environment)
    assert back.code == 0
    assert all(step["reused"] for step in back.json["steps"])
    assert (tmp_path / "int8.onnx").read_bytes() == expected

    assert PASSWORD not in str([down, back])
    files = [path for folder in (home, remote) for path in folder.rglob("*") if path.is_file()]
    assert [path for path in files if PASSWORD.encode() in path.read_bytes()] == [secret_file(remote)]
