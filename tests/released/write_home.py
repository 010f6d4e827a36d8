"""How home.tar.xz was made. It stands for users' homes of store format 1, so never write it with a later Calibrant.

With commit e112dd1 installed, and under a neutral host name and path, since a home records both:

    unshare -Urmu sh -c 'hostname example && mount -t tmpfs none /srv && python tests/released/write_home.py'
"""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import onnx

ROOT = Path("/srv/calibrant-home")
ARCHIVE = Path(__file__).absolute().with_name("home.tar.xz")
GRAPH = """
<ir_version: 9, opset_import: ["": 18]>
toy (float[batch, 4, 6, 6] x) => (float[batch, 4] logits) {
    [first] wide = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)
    active = Relu(wide)
    pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(active)
    [second] mixed = Conv(pooled, w2)
    joined = Add(mixed, pooled)
    flat = Flatten(joined)
    [head] logits = Gemm(flat, w3, b3)
}
"""
JOB = "{model: model.onnx, data: data.npz, precision: static, registry: toy-int8, gate: {timing: {seconds: 0.05}}}"
QUESTIONS = ["inspect", "inspect toy", "inspect other", "inspect toy:fit", "diff toy other"]


def calibrant(line):
    command = [sys.executable, "-P", "-m", "calibrant", *line.split(), "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)


def main():
    ROOT.mkdir()
    os.chdir(ROOT)
    random, model = np.random.default_rng(0), onnx.parser.parse_model(GRAPH)
    for name, shape in {"w1": (16, 4, 3, 3), "b1": (16,), "w2": (16, 16, 1, 1), "w3": (144, 4), "b3": (4,)}.items():
        weight = random.normal(scale=0.1, size=shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    onnx.save(model, "model.onnx")
    np.savez("data.npz", x=random.integers(-8, 8, (96, 4, 6, 6)).astype(np.float32) / 4)
    Path("toy.yaml").write_text(JOB)
    Path("other.yaml").write_text(JOB.replace("static, registry: toy-int8", "dynamic"))
    assert calibrant("run toy.yaml --out int8.onnx")["registration"]["promoted"]
    assert calibrant("run other.yaml")["status"] != "error"
    Path("answers.json").write_text(json.dumps({line: calibrant(line) for line in QUESTIONS}))
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        archive.add(ROOT, ".", filter=lambda member: None if member.name == "./artifacts/prefect" else member)


if __name__ == "__main__":
    main()
