"""A home of store format 1, as `write_home.py` had the released Calibrant write it."""

import json
import re
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import pytest

from calibrant.cli.main import main
from calibrant.config.loading import load_job
from calibrant.flows.launch import launch

WRITTEN_AT = "/srv/calibrant-home"
LOCATIONS = {
    "experiments": "artifact_location",
    "logged_models": "artifact_location",
    "model_versions": "storage_location",
    "runs": "artifact_uri",
}
CHAMPION = "models:/toy-int8@champion"


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    """A home holds absolute paths, so they are pointed at the copy."""
    with tarfile.open(Path(__file__).with_name("home.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    for pattern in ("answers.json", "artifacts/store/runs/*", "artifacts/store/registered/*"):
        for path in tmp_path.glob(pattern):
            path.write_text(path.read_text().replace(WRITTEN_AT, str(tmp_path)))
    with closing(sqlite3.connect("artifacts/mlflow/mlflow.db")) as database, database:
        for table, column in LOCATIONS.items():
            database.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", (WRITTEN_AT, str(tmp_path)))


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


def test_inspect_and_diff_answer_as_they_did(ask):
    answers = json.loads(Path("answers.json").read_text())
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


def test_a_new_run_reports_drift_against_the_champion_and_is_compared_with_it(prefect):
    # Half of these values lie beyond what the champion was calibrated on.
    rows = np.load("data.npz")["x"]
    np.savez("data.npz", x=2 * rows)
    result = launch(load_job(Path("toy.yaml")))
    share = re.search(r"Drift: the scales of version 1 would clip ([\d.]+)% of 'x'", " ".join(result.notes))
    assert float(share[1]) == pytest.approx(100 * np.mean((2 * rows < rows.min()) | (2 * rows > rows.max())), abs=7)
    assert "Version 2 of toy-int8 takes the alias champion: its error against FP32" in result.registration.message
