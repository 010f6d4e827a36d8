import json

import numpy as np
import onnx
import pytest
from mlflow import MlflowClient
from onnxruntime.quantization import quantize_dynamic
from support.flow import calibrant as command
from support.flow import tiny_model, tiny_samples, write_tiny_job

import calibrant

UNTIMED = {"gate.min_speedup": 0, "gate.timing.seconds": 0.01}


def test_another_quantizer_s_file_is_judged_on_all_rows(prefect, home, tmp_path):
    job = write_tiny_job(tmp_path, out="served.onnx", max_size=0.5, home=home, **{"registry.name": "tiny"})
    quantize_dynamic(tmp_path / "model.onnx", tmp_path / "theirs.onnx", reduce_range=True)
    done = command("check", job, "theirs.onnx", "--json", cwd=tmp_path)
    assert done.code == 0, done.stderr
    result = done.json
    assert "size" in [check["name"] for check in result["checks"]]
    assert (result["metrics"]["gate_rows"], result["metrics"]["int8_weight_share"]) == (200, 1)
    # A job file's destinations are those of its own result.
    assert (result["out"], result["registration"], (tmp_path / "served.onnx").exists()) == (None, None, False)
    report = MlflowClient(result["tracking_uri"]).download_artifacts(result["mlflow_run_id"], "report.html", tmp_path)
    assert "theirs.onnx" in (tmp_path / report).read_text()
    run = MlflowClient(result["tracking_uri"]).get_run(result["mlflow_run_id"])
    assert run.info.run_name.startswith("check tiny ") and "theirs" in run.data.tags["mlflow.note.content"]
    assert command("inspect", "latest", "--home", home, "--json").json["checks"] == result["checks"]


def test_a_multi_label_model_with_shifted_logits_fails_from_python(prefect, home, tmp_path):
    onnx.save(tiny_model(), tmp_path / "model.onnx")
    (tmp_path / "config.json").write_text(json.dumps({"problem_type": "multi_label_classification"}))
    shifted = tiny_model()
    bias = shifted.graph.initializer[-1]
    bias.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(bias) - np.float32(20), bias.name))
    with pytest.raises(calibrant.GateError, match="nats through a sigmoid") as refusal:
        calibrant.check(tmp_path / "model.onnx", shifted, tiny_samples(16), max_size=0.5, home=home, settings=UNTIMED)
    assert {check.name for check in refusal.value.result.checks if check.is_failure} == {
        "kl",
        "ruined_row",
        "int8_share",
        "size",
    }
