import os

import pytest

from calibrant.errors import InputError
from calibrant.modelio.destination import check_destination


@pytest.fixture
def inputs(tmp_path, store):
    (tmp_path / "photos").mkdir()
    for name in ("model.onnx", "photos/cat.jpg", "photos/earlier.onnx"):
        (tmp_path / name).touch()
    (tmp_path / "symbolic.onnx").symlink_to("model.onnx")
    (tmp_path / "hard.onnx").hardlink_to(tmp_path / "model.onnx")
    os.mkfifo(tmp_path / "pipe")
    return [tmp_path / "model.onnx", tmp_path / "photos"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("model.onnx", "inputs"),
        ("photos/../model.onnx", "inputs"),
        ("absent/../model.onnx", "inputs"),
        ("symbolic.onnx", "inputs"),
        ("hard.onnx", "inputs"),
        ("photos/cat.jpg", "inputs"),
        ("tokenizer.json", "settings"),
        ("photos", "folder or a device"),
        ("pipe", "folder or a device"),
        ("model.onnx/int8.onnx", "not a folder"),
        ("home/store/objects/int8.onnx", "manages"),
        ("x" * 300, "cannot be used"),
    ],
)
def test_refused(tmp_path, inputs, name, message):
    with pytest.raises(InputError, match=message):
        check_destination(tmp_path / name, inputs)


@pytest.mark.parametrize("name", ["int8.onnx", "new/folder/int8.onnx", "photos/earlier.onnx", "home/int8.onnx"])
def test_allowed(tmp_path, inputs, name):
    check_destination(tmp_path / name, inputs)
