import glob
import json
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import pytest
import yaml
from pydantic import ValidationError

from calibrant.config.loading import load_job, parse_assignment
from calibrant.config.manual import manual
from calibrant.errors import InputError

BARE = {"model": "m.onnx", "data": "d.npz"}


def job_file(folder, text):
    folder.mkdir(exist_ok=True)
    path = folder / "nightly.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def test_later_layers_win_key_by_key(tmp_path):
    file = job_file(tmp_path, "model: m.onnx\ndata: d.npz\ngate:\n  max_kl: 1e-2\n  min_sqnr_db: 30\n")
    job = load_job(file, {"gate.min_sqnr_db": "25"})
    assert (job.name, job.gate.max_kl, job.gate.min_sqnr_db, job.gate.min_agreement) == ("nightly", 0.01, 25, 0.99)
    with pytest.raises(ValidationError, match="frozen"):
        job.gate.max_kl = 1


def test_paths_are_relative_to_the_layer_that_names_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "jobs [1]"
    file = job_file(folder, "model: [m.onnx, 'hf://a/b/c.onnx', 'models:/x@y']\ndata: '*.txt'\nhome: h\n")
    job = load_job(file, {"eval": "e.txt", "reading.tokenizer": "t.json"})
    assert job.model == (str(folder / "m.onnx"), "hf://a/b/c.onnx", "models:/x@y")
    assert job.data == f"{glob.escape(str(folder))}/*.txt"
    assert (job.home, job.eval, job.reading.tokenizer) == (folder / "h", f"{tmp_path}/e.txt", f"{tmp_path}/t.json")


def test_the_home_is_the_option_else_the_variable_else_artifacts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load_job(None, BARE).home == tmp_path / "artifacts"
    monkeypatch.setenv("CALIBRANT_HOME", "variable")
    assert load_job(None, BARE).home == tmp_path / "variable"
    assert load_job(None, BARE, {"home": "option"}).home == tmp_path / "option"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"precison": "static"}, "Did you mean `precision`"),
        ({"gate": {"max_lk": 1}}, "Did you mean `gate.max_kl`"),
        ({"fit.exclude": "x"}, "Did you mean `layers.exclude`"),
        ({"zzzz": 1}, "calibrant plan"),
        ({"precision": "int4"}, "`precision` cannot be 'int4'. It should be 'auto', 'static'"),
        ({"gate.max_kl": "nan"}, "`gate.max_kl` cannot be 'nan'"),
        ({"gate": 3}, "group of settings"),
        ({"metric": "acuracy"}, "Choose from accuracy"),
        ({"out": ""}, "not a path"),
        ({"model": 3}, "`model` cannot be 3"),
        ({"target": ["ort-cpu", "openvino"], "out": "x.onnx"}, "needs `{target}`"),
        ({"execution.dask": "tcp://me:secret@host:1"}, "`execution.dask` cannot be"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(InputError) as raised:
        load_job(None, BARE, settings)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "key: value"),
        ("model: m.onnx\n", "Give --data"),
        ("model: a\ndata: b\nmodel: c\n", "line 3: `model` is set twice"),
        ("model: a\ndata: *.txt\n", "line 2.*needs quotes"),
        ("model: &a [x]\ndata: *a\n", "aliases"),
        ("model: " + "[" * 5000, "deeper than"),
        (b"model: \xe9\xff", "UTF-8"),
        pytest.param("#" * (2 << 20), "1 MiB", id="large"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_job_file_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_job(job_file(tmp_path, text))


def test_a_file_from_notepad_keeps_its_words(tmp_path):
    job = load_job(job_file(tmp_path, "\ufeffmodel: m.onnx\r\ndata: d.csv\r\nlabel: no\r\nname: 1.10\r\ngate:\r\n"))
    assert (job.reading.label, job.name) == ("no", "1.10")


def test_assignments():
    texts = "layers.exclude=*head*", "passes.skip=[a, b]", "label=false", "gate.outputs.kinds.x.1=ignore", "metric=f1"
    job = load_job(None, BARE, dict(map(parse_assignment, texts)))
    assert (job.layers.exclude, job.passes.skip, job.reading.label) == (("*head*",), ("a", "b"), False)
    assert (job.gate.outputs.kinds, job.gate.metric.name) == ({"x.1": "ignore"}, "f1")
    with pytest.raises(InputError, match="KEY=VALUE"):
        parse_assignment("precision")


def test_a_resolved_job_reads_back_as_itself(tmp_path):
    job = load_job(None, BARE, {"schedule.interval": "3600", "reading.image.resize": [3, 4]})
    assert load_job(job_file(tmp_path, yaml.safe_dump(job.model_dump(mode="json")))) == job


def test_each_model_and_target_gets_its_own_file():
    models = ["/a/onnx/model.onnx", "/b/a.onnx", "/b/a.onnx"]
    job = load_job(None, BARE, {"model": models, "target": ["x", "y"], "out": "/{model}-{target}.onnx"})
    assert [job.out_of(model, "y") for model in job.model] == [Path("/a-1-y.onnx"), Path("/a-2-y.onnx")]


def test_the_jobs_that_ship_are_valid():
    conf = Path(str(files("calibrant.conf")))
    jobs = [load_job(path) for path in (conf / "demo.yaml", *conf.glob("examples/*.yaml"))]
    assert len(jobs) >= 4
    assert len(set(Path(jobs[0].data).read_text("utf-8").splitlines())) == 200


def test_the_manual_is_current():
    page = Path(__file__).parents[2] / "docs" / "configuration.md"
    assert page.read_text("utf-8") == manual(), "Run `make docs`."


def test_settings_and_help_load_nothing_heavy():
    code = "import json, sys, calibrant.cli.main, calibrant.config.loading; print(json.dumps(list(sys.modules)))"
    loaded = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    assert not {"numpy", "onnx", "prefect", "mlflow", "pyarrow"} & set(loaded)
