import asyncio
import inspect
import logging
import os
import subprocess
import sys

import mlflow
import numpy as np
import onnx
import pyarrow as pa
import pytest
from support.flow import QUICK, tiny_model, tiny_samples

import calibrant


@pytest.fixture
def quantize(home):
    return lambda *arguments, settings=None, **options: calibrant.quantize(
        *arguments, home=home, settings=QUICK | (settings or {}), **options
    )


def test_objects_give_the_model_that_their_files_do_and_stay_as_they_were(quantize, tiny_run, prefect, tmp_path):
    model, samples = tiny_model(), tiny_samples()
    root = logging.getLogger()
    surroundings = dict(os.environ), root.handlers[:], root.level, mlflow.get_tracking_uri()
    result = quantize(model, samples, out=tmp_path / "int8.onnx")

    assert isinstance(result, calibrant.Result) and result.passed
    assert result.out.read_bytes() == tiny_run[0].out.read_bytes()
    assert model == tiny_model()
    assert list(samples) == ["x"] and samples["x"].flags.writeable
    np.testing.assert_array_equal(samples["x"], tiny_samples()["x"])
    assert (dict(os.environ), root.handlers, root.level, mlflow.get_tracking_uri()) == surroundings

    table = pa.table({"x": list(samples["x"])})
    again = quantize(model, table)
    assert again.step("load-model").reused and again.step("emit").artifact == result.step("emit").artifact


def test_in_a_running_event_loop_with_a_generator_and_no_server(quantize):
    """A notebook's cell runs inside the kernel's loop."""

    async def cell():
        batches = ({"x": rows} for rows in np.split(tiny_samples()["x"], 10))
        return quantize(tiny_model(), batches, eval=tiny_samples(seed=1, labelled=True))

    assert asyncio.run(cell()).metrics["metric_fp32"] == 1


def test_inside_a_flow_it_is_a_subflow_and_a_failed_gate_can_be_returned(quantize, prefect):
    from prefect import flow, get_client
    from prefect.runtime import flow_run

    @flow
    def pipeline():
        return flow_run.id, quantize(tiny_model(), tiny_samples()["x"], settings={"gate.max_kl": 1e-12}, check=False)

    parent, result = pipeline()
    assert (result.status, result.passed, result.model_uri) == ("failed", False, None)
    child = mlflow.MlflowClient(result.tracking_uri).get_run(result.mlflow_run_id).data.tags["prefect.flow_run_id"]
    with get_client(sync_client=True) as client:
        subflow = client.read_flow_run(child)
        assert subflow.state.is_failed()
        assert str(client.read_task_run(subflow.parent_task_run_id).flow_run_id) == parent


def test_a_model_from_the_registry(quantize, tiny_run, home, prefect, tmp_path):
    mlflow.onnx.save_model(tiny_model(), tmp_path / "fp32", pip_requirements=["onnxruntime"])
    client = mlflow.MlflowClient(f"sqlite:///{home}/mlflow/mlflow.db")
    client.create_registered_model("tiny")
    version = client.create_model_version("tiny", (tmp_path / "fp32").as_uri()).version
    client.set_registered_model_alias("tiny", "production", version)

    result = quantize("models:/tiny@production", tiny_samples(), out=tmp_path / "int8.onnx")
    assert onnx.load(result.out).graph == onnx.load(tiny_run[0].out).graph
    with pytest.raises(calibrant.InputError, match="staging"):
        quantize("models:/tiny@staging", tiny_samples())


def test_what_is_no_model_is_refused(quantize, tmp_path):
    with pytest.raises(calibrant.InputError, match="The model is a bytes"):
        quantize(b"bytes", tiny_samples())
    onnx.save(tiny_model(), tmp_path / "model.onnx", save_as_external_data=True)
    with pytest.raises(calibrant.InputError, match="without its external weights"):
        quantize(onnx.load(tmp_path / "model.onnx", load_external_data=False), tiny_samples())


def test_importing_the_package_turns_telemetry_off():
    code = "import calibrant, os; print(os.environ['ORT_DISABLE_TELEMETRY'], os.environ['DO_NOT_TRACK'])"
    code += "; print(os.environ['PREFECT_SERVER_ANALYTICS_ENABLED'], os.environ['MLFLOW_DISABLE_TELEMETRY'])"
    assert subprocess.check_output([sys.executable, "-c", code], env={}, text=True).split() == [
        "1",
        "1",
        "false",
        "true",
    ]


@pytest.mark.parametrize("function", [calibrant.quantize, calibrant.check])
def test_a_signature_can_be_read_as_prefect_s_task_does(function):
    assert "model" in inspect.signature(function).parameters
