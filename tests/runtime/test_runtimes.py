import os
import subprocess
import sys

import numpy as np
import pytest
from support.gate import normal, put_text

from calibrant.errors import InputError
from calibrant.runtime.protocol import RUNTIMES, load_runtime, open_model
from calibrant.targets.table import load_target

QUANTIZED = """q = QuantizeLinear(x, s, u) d = DequantizeLinear(q, s, u) w = DequantizeLinear(wq, s, i)
    [dense] h = MatMul(d, w)"""
WEIGHTS = {
    "s": np.array(0.02, np.float32),
    "u": np.array(128, np.uint8),
    "i": np.array(0, np.int8),
    "wq": (normal(128, 128) * 12).astype(np.int8),
    "wf": normal(128, 128),
}


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_stored_model_runs_and_keeps_earlier_results(store, runtime):
    text = "g (float[N,128] x) => (float[N,128] z, float[N,128] a) { z = MatMul(x, wf) a = Neg(x) }"
    run = open_model(store.path(put_text(store, text, wf=WEIGHTS["wf"])), runtime, threads=1)
    x = normal(3, 128)
    product, negated = run({"x": x})
    run({"x": x + 1})
    np.testing.assert_allclose(product, x @ WEIGHTS["wf"], atol=0.3)
    np.testing.assert_allclose(negated, -x, rtol=0.01)


def test_openvino_runs_at_the_precision_that_its_users_get(store):
    path = store.path(put_text(store, "g (float[N,128] x) => (float[N,128] z) { z = MatMul(x, wf) }", wf=WEIGHTS["wf"]))
    feeds = {"x": normal(3, 128)}
    theirs = load_runtime("openvino").ov.Core().compile_model(path, "CPU")(feeds)[0]
    np.testing.assert_allclose(open_model(path, "openvino")(feeds)[0], theirs, atol=1e-4)


def test_a_target_holds_openvino_to_fp32(store):
    path = store.path(put_text(store, "g (float[N,128] x) => (float[N,128] z) { z = MatMul(x, wf) }", wf=WEIGHTS["wf"]))
    x, target = normal(3, 128), load_target("openvino-fp32")
    np.testing.assert_allclose(open_model(path, target.runtime)({"x": x})[0], x @ WEIGHTS["wf"], atol=1e-4)
    assert target.skips_passes == load_target("openvino").skips_passes


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_unread_and_scalar_inputs_and_outputs_of_other_types(store, runtime):
    text = """g (int64[N] unread, float[N,3] x, float s) => (int64[N] best, bool[N,3] above, float[N,3] same) {
        best = ArgMax<axis=1, keepdims=0>(x) above = Greater(x, s) same = Identity(x) }"""
    x = normal(2, 3)
    feeds = {"x": x, "s": np.array(0.2, np.float32), "unread": np.zeros(2, np.int64)}
    outputs = open_model(store.path(put_text(store, text)), runtime, threads=1)(feeds)
    for output, expected in zip(outputs, (x.argmax(1), x > 0.2, x), strict=True):
        np.testing.assert_array_equal(output, expected, strict=True)


@pytest.mark.parametrize(("runtime", "alias"), [("onnxruntime", "h"), ("openvino", "dense")])
def test_only_integer_kernels_are_counted(store, runtime, alias):
    text = f"g (float[N,128] x) => (float[N,128] y) {{ {QUANTIZED} t = Tanh(h) y = MatMul(t, wf) }}"
    (kernel,) = load_runtime(runtime).integer_kernels(store, put_text(store, text, **WEIGHTS))
    assert alias in kernel.names
    assert not any(store.scratch.iterdir())


def test_kernels_in_bodies_are_counted(store):
    text = f"""g (float[N,128] x, bool c) => (float[N,128] y) {{
        y = If(c) <then_branch = a () => (float[N,128] h) {{ {QUANTIZED} }},
                   else_branch = b () => (float[N,128] n) {{ n = Neg(x) }}> }}"""
    kernels = load_runtime("onnxruntime").integer_kernels(store, put_text(store, text, **WEIGHTS))
    assert [kernel.op for kernel in kernels] == ["MatMulIntegerToFloat"]


def test_sequences_and_strings_become_arrays(store):
    text = "g (float[2] x) => (seq(float[2]) s, string[2] t) { s = SequenceConstruct(x, x) t = Cast<to=8>(x) }"
    sequence, strings = open_model(store.path(put_text(store, text)), "onnxruntime")({"x": np.float32([1, 2])})
    assert (sequence.tolist(), strings.tolist(), strings.dtype.kind) == ([1, 2, 1, 2], ["1", "2"], "U")


def test_a_model_that_openvino_cannot_compile_is_bad_input(store):
    text = "g (float[2,2] x) => (float y) { y = Unheard(x) }"
    with pytest.raises(InputError, match=r"Unheard.*ort-cpu"):
        open_model(store.path(put_text(store, text)), "openvino")


def test_openvino_telemetry_is_off_outside_ci_too(tmp_path):
    script = """
import os, sys
sys.addaudithook(lambda event, _: os._exit(9) if event in ("socket.connect", "socket.getaddrinfo") else None)
import calibrant.runtime.openvino, openvino_telemetry
assert not openvino_telemetry.Telemetry().consent and "CI" not in os.environ
"""
    # An empty folder as the home has no record of an opt-out, so only the variable can turn it off.
    environment = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    subprocess.run([sys.executable, "-c", script], env=environment | {"HOME": str(tmp_path)}, check=True)
    assert not (tmp_path / "intel").exists()
