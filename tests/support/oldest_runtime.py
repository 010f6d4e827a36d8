"""Runs emitted files in the oldest supported ONNX Runtime, which `make test` installs beside the environment's own."""

import atexit
import os
import pickle
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
from support.engine import decibels

from calibrant.targets.oldest_runtime import OLDEST, oldest_runtime

FOLDER = Path(sys.prefix, "oldest-runtime")
WORKER = """
import pickle, sys
import onnxruntime as ort

while sys.stdin.buffer.peek():
    file, feeds = pickle.load(sys.stdin.buffer)
    try:
        answer = ort.InferenceSession(file, providers=["CPUExecutionProvider"]).run(None, feeds)
    except Exception as error:
        answer = str(error)
    pickle.dump((ort.__version__, answer), sys.stdout.buffer)
    sys.stdout.flush()
"""


@cache
def _worker():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen([sys.executable, "-c", WORKER], env=os.environ | {"PYTHONPATH": str(FOLDER)}, **pipes)
    atexit.register(process.communicate)
    return process


def assert_runs_in_oldest(emitted, feeds=None):
    """Calibrant says that the file loads there, it does, and it gives what today's runtime gives."""
    if not FOLDER.exists():
        pytest.skip(f"needs `make {FOLDER}`")
    assert oldest_runtime(emitted.model) == OLDEST
    feeds = feeds or emitted.engine.data
    pickle.dump((str(emitted.file), feeds), _worker().stdin)
    _worker().stdin.flush()
    version, outputs = pickle.load(_worker().stdout)
    assert version.startswith(f"{OLDEST}.")
    assert not isinstance(outputs, str), outputs
    assert min(map(decibels, outputs, emitted.run(feeds))) > 35
