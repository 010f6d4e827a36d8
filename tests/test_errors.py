import errno

import pytest

from calibrant.errors import InputError, explain, redact


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        ("at postgresql://me:p@ss@db/runs failed", "at postgresql://db/runs failed"),
        ("at postgresql://me:pa/ss@db/runs failed", "at postgresql://db/runs failed"),
        ("'https://host/file?token=abc&x=1' failed", "'https://host/file' failed"),
        ("models:/name@champion", "models:/name@champion"),
        ("hf://owner/repo@v2/model.onnx", "hf://owner/repo@v2/model.onnx"),
        ("sqlite:////home/me@work/a:b@c/mlflow.db", "sqlite:////home/me@work/a:b@c/mlflow.db"),
    ],
)
def test_credentials_are_removed_and_nothing_else(text, clean):
    assert redact(text) == clean


def test_messages():
    assert explain(InputError("No input \x1b[2Jé")) == "No input \\x1b[2Jé"
    assert explain(OSError(errno.ENOSPC, "No space")).startswith("The disk is full.")
    assert explain(MemoryError()) == "MemoryError"
