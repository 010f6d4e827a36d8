"""A home of store format 1, as `write_home.py` had the released Calibrant write it."""

import json
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

import mlflow
import numpy as np
import onnx
import pytest
from support.serving import mlflow_of
from support.unprivileged import without_root

from calibrant.cli.main import main
from calibrant.config.loading import load_job
from calibrant.flows.launch import launch
from calibrant.tracking.location import home_database

WRITTEN_AT = "/srv/calibrant-home"
CHAMPION = "models:/toy-int8@champion"


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    """Far from where it was written."""
    with tarfile.open(Path(__file__).with_name("home.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def ask(capsys):
    def answer(line):
        code, printed = main([*line.split(), "--json"]), capsys.readouterr()
        assert code == 0, printed
        return json.loads(printed.out)

    return answer


def assert_holds(today, then, place):
    """Fields may have been added since."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert_holds(today[key], value, f"{place}.{key}")
    elif isinstance(then, list):
        for pair in zip(today, then, strict=True):
            assert_holds(*pair, place)
    else:
        assert today == pytest.approx(then), place


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_inspect_and_diff_answer_as_they_did(ask):
    answers = json.loads(Path("answers.json").read_text().replace(f"{WRITTEN_AT}/artifacts", f"{Path.cwd()}/artifacts"))
    assert len(answers) == 5
    for line, answer in answers.items():
        assert_holds(ask(line), answer, line)


def test_the_model_and_the_report_are_exported(ask):
    ask("export toy --out again.onnx")
    assert onnx.load("again.onnx").graph == onnx.load("int8.onnx").graph
    for job in ("toy", "other"):
        ask(f"export {job} --out {job}.html")
        assert ask(f"inspect {job}")["checks"][0]["message"] in Path(f"{job}.html").read_text()


def test_gc_keeps_the_champions_run_whole(ask):
    before = ask("verify")["checked"]
    assert ask("gc --keep-runs 0").items() >= {"kept_runs": 1, "removed_runs": 1}.items()
    assert 0 < ask("verify")["checked"] < before
    ask(f"export {CHAMPION} --out champion.onnx")
    assert onnx.load("champion.onnx").graph == onnx.load("int8.onnx").graph


def test_a_new_run_in_a_copy_is_compared_with_the_champion_and_leaves_the_original_alone(
    prefect, tmp_path_factory, ask
):
    ask("verify")
    # Half of these values lie beyond what the champion was calibrated on.
    rows = np.load("data.npz")["x"]
    np.savez("data.npz", x=2 * rows)
    original, before = Path.cwd(), files_in(Path.cwd())
    copy = shutil.copytree(original, tmp_path_factory.mktemp("copy") / "a 100% copy")
    result = launch(load_job(copy / "toy.yaml", {"home": copy / "artifacts"}))
    assert files_in(original) == before
    assert (copy / "artifacts/mlflow/artifacts" / result.mlflow_run_id / "artifacts/report.html").exists()
    share = re.search(r"Drift: the scales of version 1 would clip ([\d.]+)% of 'x'", " ".join(result.notes))
    assert float(share[1]) == pytest.approx(100 * np.mean((2 * rows < rows.min()) | (2 * rows > rows.max())), abs=7)
    assert "Version 2 of toy-int8 takes the alias champion: its error against FP32" in result.registration.message


def test_after_any_command_the_champion_loads_in_plain_mlflow(ask, monkeypatch):
    ask("inspect")
    Path("artifacts").rename("renamed")
    ask("verify --home renamed")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", home_database(Path("renamed")))
    assert mlflow.pyfunc.load_model(CHAMPION).predict({"x": np.load("data.npz")["x"]})["logits"].shape == (96, 4)


def test_gc_releases_a_deleted_version(ask):
    mlflow_of(Path("artifacts")).delete_registered_model("toy-int8")
    assert ask("gc --keep-runs 0")["kept_runs"] == 0


def test_export_spares_a_source_model_that_moved_with_its_home():
    before = Path("model.onnx").read_bytes()
    assert main(["export", "toy", "--out", "model.onnx"]) == 2
    assert Path("model.onnx").read_bytes() == before


def test_a_read_only_home_can_be_read_and_refuses_the_rest():
    Path("artifacts/store/scratch").rmdir()  # Many ways of copying drop an empty folder.
    subprocess.run(["chmod", "-R", "a-w", "artifacts"], check=True)
    before = files_in(Path("artifacts"))
    reading = ["verify", "inspect toy:fit", "diff toy other", f"diff {CHAMPION} toy", "export toy --out again.onnx"]
    reading += ["export toy --out toy.html"]
    script = "import sys; from calibrant.cli.main import main; print([main(line.split()) for line in sys.argv[1:]])"
    done = without_root(script, *reading, "gc", "run toy.yaml")
    assert done.stdout.splitlines()[-1] == str([0] * len(reading) + [2, 2]), done.stderr
    assert done.stderr.count("cannot be written") == 2
    assert onnx.load("again.onnx").graph == onnx.load("int8.onnx").graph
    assert files_in(Path("artifacts")) == before
