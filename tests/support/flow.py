"""A tiny classifier with its samples, and ways to put it through the whole flow."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

WIDTH, HIDDEN, CLASSES = 64, 128, 8
GRAPH = f"""
<ir_version: 9, opset_import: ["": 18]>
tiny (float[batch, {WIDTH}] x) => (float[batch, {CLASSES}] logits) {{
    [first] hidden = Gemm(x, w1, b1)
    active = Relu(hidden)
    same = Identity(active)
    [second] logits = Gemm(same, w2, b2)
}}
"""
# An explicit precision keeps timings out of the result, and the gate from judging a model this small by its speed.
QUICK = {"precision": "static", "gate.timing.seconds": 0.05}


def tiny_weights(seed=0):
    random = np.random.default_rng(seed)
    shapes = {"w1": (WIDTH, HIDDEN), "b1": (HIDDEN,), "w2": (HIDDEN, CLASSES), "b2": (CLASSES,)}
    return {name: (random.normal(size=shape) / shape[0] ** 0.5).astype(np.float32) for name, shape in shapes.items()}


def tiny_model(seed=0):
    model = onnx.parser.parse_model(GRAPH)
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, name) for name, array in tiny_weights(seed).items()
    )
    return model


def tiny_samples(rows=200, seed=0, *, labelled=False):
    """Labels are the answers of `tiny_model(0)`."""
    x, weights = np.random.default_rng([seed, 1]).normal(size=(rows, WIDTH)).astype(np.float32), tiny_weights()
    logits = np.maximum(x @ weights["w1"] + weights["b1"], 0) @ weights["w2"] + weights["b2"]
    return {"x": x} | ({"label": logits.argmax(1)} if labelled else {})


def write_tiny_job(folder, **settings):
    """Writes model.onnx, data.npz and tiny.yaml, and gives the job file. Keys of `settings` may be dotted."""
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(tiny_model(), folder / "model.onnx")
    np.savez(folder / "data.npz", **tiny_samples())
    job = {"model": "model.onnx", "data": "data.npz", **QUICK, **settings}
    (folder / "tiny.yaml").write_text(json.dumps(job, default=str))
    return folder / "tiny.yaml"


@dataclass(frozen=True)
class Command:
    code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


def command_line(*arguments):
    return [sys.executable, "-P", "-m", "calibrant", *map(str, arguments)]


def calibrant(*arguments, cwd: Path | None = None, env=None):
    """Runs the command in a process of its own."""
    done = subprocess.run(command_line(*arguments), cwd=cwd, env=env, capture_output=True, text=True, timeout=600)
    return Command(done.returncode, done.stdout, done.stderr)
