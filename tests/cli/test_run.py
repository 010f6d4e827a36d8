import json
import os
import re
import signal
import socket
import subprocess
import sys

import numpy as np
import onnx
import psutil
import pytest
import yaml
from mlflow import MlflowClient
from support.flow import calibrant, command_line, tiny_model, tiny_samples, write_tiny_job

from calibrant.cli.main import main
from calibrant.config.loading import load_job
from calibrant.store.locks import locked
from calibrant.store.objects import Store

KEPT = b"the model in service"


@pytest.fixture
def job(tmp_path, home, monkeypatch):
    """In the current folder, with something at `out` that a failure must leave alone."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "int8.onnx").write_bytes(KEPT)
    return write_tiny_job(tmp_path, home=home, out="int8.onnx")


def assert_failed(command, code, cause, job):
    assert command.code == code
    assert cause in command.json["error"]
    assert command.stderr.splitlines()[-1] == f"Error: {command.json['error']}"
    assert "Traceback" not in command.stderr
    assert job.with_name("int8.onnx").read_bytes() == KEPT


def mlflow_run(command):
    return MlflowClient(command.json["tracking_uri"]).get_run(command.json["mlflow_run_id"])


def test_a_first_run_needs_no_server_and_prints_only_its_summary(tmp_path):
    write_tiny_job(tmp_path)
    np.savez(tmp_path / "eval.npz", **tiny_samples(seed=1, labelled=True))
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    user = {"HOME": str(tmp_path / "user")}
    options = ["--data", "data.npz", "--eval", "eval.npz", "--precision", "static", "--out", "new/int8.onnx"]
    command = calibrant("run", "model.onnx", *options, cwd=tmp_path, env=os.environ | user)

    assert command.code == 0, command.stderr
    assert command.stdout.startswith("PASSED")
    for part in ("KL divergence", "accuracy", "speed of FP32", "size", "new/int8.onnx", "calibrant serve"):
        assert part in command.stdout
    assert re.search(r"changed most: eval.npz row \d+, \d+", command.stdout)
    assert all(re.search(r" so far$|: \d+ of \d+", line) for line in command.stderr.splitlines())
    assert {path.name for path in tmp_path.iterdir()} == {*before, "artifacts", "new"}
    assert all((tmp_path / name).read_bytes() == content for name, content in before.items())
    assert not [each for each in psutil.process_iter(["cwd"]) if str(each.info["cwd"]).startswith(str(tmp_path))]


def test_json_is_one_object_even_when_users_code_prints(job, prefect):
    source = "import numpy as np\ndef rows():\n    print('hello')\n    yield dict(np.load('data.npz'))\n"
    job.with_name("reader.py").write_text(source)
    command = calibrant("run", job, "--data", "reader:rows", "--json")
    assert command.code == 0, command.stderr
    assert command.json["status"] == "passed" and "error" not in command.json
    assert mlflow_run(command).data.metrics["kl"] == command.json["metrics"]["kl"]
    assert all({"name", "artifact", "path", "seconds", "reused"} <= set(step) for step in command.json["steps"])
    assert command.stderr.count("hello") == 1 and "PASSED" in command.stderr


def test_a_run_goes_to_the_server_of_a_prefect_profile(job, home, prefect, tmp_path):
    from prefect import get_client

    settings = "\n".join(f'{name} = "{os.environ[name]}"' for name in ("PREFECT_API_URL", "PREFECT_API_AUTH_STRING"))
    (tmp_path / "profiles.toml").write_text(f'active = "team"\n[profiles.team]\n{settings}')
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
    command = calibrant("run", job, "--json", env=environment | {"PREFECT_HOME": str(tmp_path)})
    assert command.code == 0, command.stderr
    with get_client(sync_client=True) as client:
        assert client.read_flow_run(mlflow_run(command).data.tags["prefect.flow_run_id"]).state.is_completed()
    assert not (home / "prefect" / "prefect.db").exists()


def test_a_failed_gate_is_exit_3_and_a_failed_run_with_a_report_and_no_model(job, prefect):
    command = calibrant("run", job, "--set", "gate.max_kl=1e-12", "--json")
    assert_failed(command, 3, "The gate failed", job)
    assert command.json["status"] == "failed" and command.json["advice"]
    run = mlflow_run(command)
    assert run.info.status == "FAILED" and run.data.metrics["passed"] == 0
    assert not run.outputs.model_outputs
    files = MlflowClient(command.json["tracking_uri"]).list_artifacts(run.info.run_id)
    assert "report.html" in {file.path for file in files}


def test_an_error_within_the_flow_is_a_failed_run_with_the_steps_so_far(job, prefect):
    command = calibrant("run", job, "--set", "layers.exclude=frist", "--json")
    assert_failed(command, 2, "Did you mean 'first'?", job)
    done = {step["name"] for step in command.json["steps"]}
    assert "infer-shapes" in done and "reference" not in done
    run = mlflow_run(command)
    assert (run.info.status, run.data.tags["calibrant.error"]) == ("FAILED", command.json["error"])


def test_an_mlflow_outage_is_exit_1_and_shows_no_password(job, home, prefect):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        server = f"127.0.0.1:{silent.getsockname()[1]}"
        outage = {"MLFLOW_TRACKING_URI": f"http://me:hunter2@{server}", "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}
        command = calibrant("run", job, "--json", env=os.environ | outage)
    assert_failed(command, 1, f"MLflow at http://{server} failed", job)
    assert "hunter2" not in command.stdout + command.stderr
    assert all(step["reused"] for step in calibrant("run", job, "--json").json["steps"])


def test_ctrl_c_ends_the_run_and_its_records(job, tiny_run, home, prefect):
    lock = Store(home).steps / f"{tiny_run[1].step('calibrate').key}.lock"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}

    def heed_ctrl_c():
        """Tests that were started in a shell's background ignore it, and a child would inherit that."""
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with locked(lock), psutil.Popen(command_line("run", job, "--json"), preexec_fn=heed_ctrl_c, **pipes) as process:
        while not any(file.path == str(lock) for file in process.open_files()):
            with pytest.raises(psutil.TimeoutExpired):
                process.wait(0.1)
        process.send_signal(signal.SIGINT)
        stdout, stderr = process.communicate(timeout=60)
    assert (process.returncode, json.loads(stdout)["status"]) == (1, "error")
    assert stderr.splitlines()[-1].startswith("Error: Interrupted") and "Traceback" not in stderr
    client = MlflowClient(f"sqlite:///{home}/mlflow/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("calibrant").experiment_id])
    assert run.info.status == "FAILED"
    assert job.with_name("int8.onnx").read_bytes() == KEPT


def truncate(folder):
    (folder / "model.onnx").write_bytes(tiny_model().SerializeToString()[:20000])


def move_weights_out(folder):
    model = tiny_model()
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights.bin")
    (folder / "inner").mkdir()
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        entry.value = "../weights.bin" if entry.key == "location" else entry.value
    (folder / "inner/model.onnx").write_bytes(model.SerializeToString())


def save(**columns):
    return lambda folder: np.savez(folder / "data.npz", **columns)


X = tiny_samples()["x"]
BAD_INPUT = {
    "truncated model": (truncate, [], "cut short"),
    "weights outside": (move_weights_out, ["--set", "model=inner/model.onnx"], "outside"),
    "wrong columns": (save(a=X, b=X), [], "'x'"),
    "wrong shape": (save(x=X[:, :5]), [], "64"),
    "nan": (save(x=np.where(X > 3, np.nan, X)), [], "NaN"),
    "no rows": (save(x=X[:0]), [], "no rows"),
    "missing data": (None, ["--data", "none.npz"], "none.npz"),
    "out is the model": (None, ["--out", "model.onnx"], "one of the run's inputs"),
    "out is the data": (None, ["--out", "./data.npz"], "one of the run's inputs"),
    "out is the weights": (move_weights_out, ["--out", "weights.bin"], "one of the run's inputs"),
    "home is a file": (None, ["--home", "model.onnx"], "home"),
    "unknown option": (None, ["--dta", "x"], "--data"),
    "unknown key": (None, ["--set", "gate.max_lk=1"], "gate.max_kl"),
    "unknown target": (None, ["--target", "ort"], "ort-cpu"),
    "unknown precision": (None, ["--precision", "int4"], "'static'"),
}


@pytest.mark.parametrize(("damage", "options", "cause"), BAD_INPUT.values(), ids=BAD_INPUT)
def test_bad_input_is_exit_2_before_any_slow_step(job, home, prefect, capfd, damage, options, cause):
    if damage:
        damage(job.parent)
    before = {path: path.read_bytes() for path in job.parent.glob("*.*")}
    assert main(["run", str(job), *options, "--json"]) == 2
    stdout, stderr = capfd.readouterr()
    assert cause in json.loads(stdout)["error"]
    assert stderr.splitlines()[-1] == f"Error: {json.loads(stdout)['error']}"
    assert {path: path.read_bytes() for path in job.parent.glob("*.*")} == before
    assert len(list(home.glob("store/steps/*.json"))) <= 2


def test_plan_prints_a_job_file_and_the_steps_and_runs_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    arguments = ["plan", "model.onnx", "--data", "data.npz", "--set", "gate.max_kl=0.01", "--precision", "weights"]
    assert main([*arguments, "--json"]) == 0
    planned = json.loads(capsys.readouterr().out)
    assert (planned["config"]["gate"]["max_kl"], planned["config"]["precision"]) == (0.01, "weights")
    assert {"name": "emit"} in planned["steps"]
    assert main(arguments) == 0
    assert not list(tmp_path.iterdir())

    (tmp_path / "job.yaml").write_text(text := capsys.readouterr().out)
    assert yaml.safe_load(text) == planned["config"] == load_job(tmp_path / "job.yaml").model_dump(mode="json")


@pytest.mark.parametrize("arguments", [["--help"], ["run", "--help"], ["run", "--nothing"]])
def test_help_and_bad_options_import_nothing_slow(arguments):
    code = f"import sys; from calibrant.cli.main import main; main({arguments}); print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-P", "-c", code], text=True).splitlines()[-1].split()
    assert "typer" in imported
    assert not {"numpy", "onnx", "prefect", "mlflow", "calibrant.config.job"} & set(imported)
