from pathlib import Path

import pytest

from calibrant.cli.main import main
from calibrant.config.loading import PLACES, load_job
from calibrant.config.schema import all_fields, kinds_of
from calibrant.errors import InputError

KEYS = sorted(PLACES | {key for key, field in all_fields().items() if Path in kinds_of(field.annotation)})


@pytest.fixture(autouse=True)
def nothing_is_written(tmp_path, monkeypatch):
    """Not even with the folder that the mistake used to make."""
    monkeypatch.chdir(tmp_path)
    Path("s3:/b").mkdir(parents=True)
    yield
    assert [path.name for path in tmp_path.rglob("*")] == ["s3:", "b"]


@pytest.mark.parametrize("key", KEYS)
def test_no_setting_takes_an_address_for_a_path(key):
    for address in ("ftp://b", Path("s3://b"), "GS://b/m.onnx", "file:///b", "simplecache::s3://b/x"):
        with pytest.raises(InputError, match=f"://.* is an address that `{key}` does not take"):
            load_job(None, {"model": "m.onnx", "data": "d.npz", key: address})


@pytest.mark.parametrize(
    "line",
    [
        "run m.onnx --data d.npz --out hf://a/b/m.onnx",
        "run m.onnx --data d.npz --home s3://b",
        "run s3://b/job.yaml",
        "serve s3://b/job.yaml",
        "serve --home s3://b",
        "trigger job --home s3://b",
        "export latest --out ftp://b/m.onnx",
        "inspect ftp://b/m.onnx",
        "gc --home s3://b",
    ],
)
def test_no_option_does(line, capsys):
    assert main(line.split()) == 2
    assert "is an address" in capsys.readouterr().err


def test_nor_does_the_variable(monkeypatch, capsys):
    monkeypatch.setenv("CALIBRANT_HOME", "s3://b")
    assert (main(["verify"]), "is an address" in capsys.readouterr().err) == (2, True)


def test_a_colon_in_a_files_name_makes_no_address(tmp_path):
    assert load_job(None, {"model": "m.onnx", "data": "d.npz", "out": "int8:v2.onnx"}).out == tmp_path / "int8:v2.onnx"


def test_models_data_and_out_may_be_in_a_bucket():
    job = load_job(None, {"model": ["s3://b/m.onnx", "gs://b/n"], "data": "az://c/*.csv", "out": "s3://b/{model}.onnx"})
    assert (job.data, job.out_of("gs://b/n", "ort-cpu")) == ("az://c/*.csv", "s3://b/n.onnx")
