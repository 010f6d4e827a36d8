import hashlib
import html
import shutil
import time
from itertools import pairwise
from pathlib import Path

import mlflow
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from mlflow import MlflowClient
from support.flow import CLASSES, WIDTH, tiny_model, tiny_samples, tiny_weights, write_tiny_job

from calibrant import progress
from calibrant.config.loading import load_job
from calibrant.errors import CalibrantError
from calibrant.flows.dry_run import step_names
from calibrant.flows.launch import launch
from calibrant.modelio import export
from calibrant.quant.spec.choice import Choice
from calibrant.store.objects import Store
from calibrant.targets.table import load_target


def predict(path, x):
    return ort.InferenceSession(path).run(None, {"x": x})[0]


def sqnr_db(expected, actual):
    return 10 * np.log10(np.square(expected).sum() / np.square(expected - actual).sum())


def recomputed(outcome):
    return {step.name for step in outcome.steps if not step.reused}


@pytest.fixture
def rerun(tiny_run, home, prefect, tmp_path):
    """Runs the tiny job from another folder, in a home that has all of its steps."""
    shutil.copytree(tiny_run[0].home / "store", home / "store")
    file = write_tiny_job(tmp_path, home=home, out="int8.onnx")
    return lambda **settings: launch(load_job(file, settings))


def test_the_model_is_int8_and_computes_what_the_source_does(tiny_run):
    job, result = tiny_run
    x = tiny_samples(seed=7)["x"]
    assert result.passed and result.out == job.out
    assert sqnr_db(predict(job.model[0], x), predict(job.out, x)) > 30
    assert job.out.stat().st_size == result.metrics["size_int8_bytes"] < 0.4 * Path(job.model[0]).stat().st_size
    session = ort.InferenceSession(job.out)
    ports = [(port.name, port.type, port.shape) for port in (*session.get_inputs(), *session.get_outputs())]
    assert ports == [("x", "tensor(float)", ["batch", WIDTH]), ("logits", "tensor(float)", ["batch", CLASSES])]


def test_the_steps_are_those_of_the_plan_and_each_is_a_file_named_by_its_content(tiny_run):
    job, result = tiny_run
    assert [step.name for step in result.steps] == step_names(job)["ort-cpu"]
    assert recomputed(result) == set(step_names(job)["ort-cpu"])
    for step in result.steps:
        assert hashlib.sha256(step.path.read_bytes()).hexdigest() == step.path.stem
        if step.path.suffix == ".onnx":
            assert predict(step.path, tiny_samples(2)["x"]).shape == (2, CLASSES)


def test_a_repeat_recomputes_nothing_and_gives_the_same_bytes(tiny_run, rerun):
    again = rerun()
    assert recomputed(again) == set()
    assert again.out.read_bytes() == tiny_run[0].out.read_bytes()
    assert again.mlflow_run_id != tiny_run[1].mlflow_run_id


def test_a_changed_threshold_recomputes_only_what_reads_it(rerun):
    """The search's record changes and its precisions do not, so the same model is not measured again."""
    assert recomputed(rerun(**{"gate.max_kl": 0.02})) == {"search", "emit", "coverage", "verdict"}


def test_the_search_has_its_own_steps_and_shares_the_calibration(rerun, home):
    settings = {"precision": "auto", "gate.min_speedup": 0}
    result = rerun(**settings)
    job = load_job(None, {"model": "a.onnx", "data": "a.npz", **settings})
    assert [step.name for step in result.steps] == step_names(job)["ort-cpu"]
    assert {"costs", "sensitivity", "search"} <= recomputed(result)
    assert result.step("calibrate").reused
    choice = Choice.get(Store(home), result.step("search").artifact)
    curve = MlflowClient(result.tracking_uri).get_metric_history(result.mlflow_run_id, "trial_sqnr_db")
    assert choice.trials and {point.step: point.value for point in curve} == {
        number: trial.sqnr_db
        for number, trial in enumerate([*choice.trials, *(each for each in choice.trials if each.chosen)], 1)
    }
    client, layers = MlflowClient(result.tracking_uri), [choice.sensitivity[name] for name in ("first", "second")]
    curve = client.get_metric_history(result.mlflow_run_id, "layer_sensitivity")
    assert {point.step: point.value for point in curve} == dict(enumerate([*layers, max(layers)], 1))
    assert client.get_run(result.mlflow_run_id).data.metrics["layer_sensitivity"] == max(layers)


def test_other_weights_or_data_under_the_same_path_are_never_a_hit(tmp_path, home, prefect):
    job = load_job(write_tiny_job(tmp_path, home=home, out="int8.onnx"))
    model, x = tmp_path / "model.onnx", tiny_samples(seed=7)["x"]
    onnx.save(tiny_model(), model, save_as_external_data=True, location="weights.bin", size_threshold=0)
    launch(job)

    (tmp_path / "weights.bin").write_bytes(b"".join(array.tobytes() for array in tiny_weights(seed=1).values()))
    other_weights = launch(job)
    assert {"load-model", "reference", "calibrate", "emit"} <= recomputed(other_weights)
    assert other_weights.step("load-data").reused
    assert sqnr_db(predict(model, x), predict(job.out, x)) > 30

    np.savez(tmp_path / "data.npz", x=10 * tiny_samples()["x"])
    other_data = launch(job)
    assert {"load-data", "reference", "calibrate", "emit"} <= recomputed(other_data)
    assert other_data.step("plan").reused
    assert sqnr_db(predict(model, 10 * x), predict(job.out, 10 * x)) > 30


def test_a_damaged_artifact_is_made_again(tiny_run, rerun, home):
    emitted = Store(home).path(tiny_run[1].step("emit").artifact)
    emitted.unlink()
    emitted.write_bytes(b"damaged")
    again = rerun()
    assert recomputed(again) == {"emit"}
    assert again.out.read_bytes() == tiny_run[0].out.read_bytes()


def test_each_target_has_its_passes_a_run_and_a_file_and_equal_lists_share_the_calibration(rerun, tmp_path):
    targets = ["ort-cpu", "tensorrt", "openvino"]
    announced = []
    progress.listeners.append(lambda title, done, total: announced.append(title))
    try:
        settings = {"calibration.sampled_positions": 2048, "passes.skip": load_target("openvino").skips_passes}
        result = rerun(target=targets, out=tmp_path / "{target}.onnx", **settings)
    finally:
        progress.listeners.pop()
    assert ["skip-padding" in {step.name for step in each.steps} for each in result.outcomes] == [True, False, True]
    calibrations = [title for title in announced if title.startswith("calibrate")]
    assert calibrations == ["calibrate (ort-cpu+openvino)", "calibrate (tensorrt)"]
    assert [(outcome.target, outcome.passed) for outcome in result.outcomes] == [(name, True) for name in targets]
    # The pass finds nothing to do in this model, so the store gives both lists one calibration.
    assert len({outcome.step("calibrate").key for outcome in result.outcomes}) == 1
    assert len({outcome.mlflow_run_id for outcome in result.outcomes}) == 3
    assert len({(tmp_path / f"{name}.onnx").read_bytes() for name in targets}) == 3


def test_no_file_changes_unless_all_can_be_written(rerun, tmp_path):
    (tmp_path / "ort-cpu").mkdir()
    (kept := tmp_path / "ort-cpu/int8.onnx").write_bytes(b"the model in service")

    def block_the_second(title, done, total):
        if title.startswith("publish"):
            (tmp_path / "tensorrt").touch()

    progress.listeners.append(block_the_second)
    try:
        with pytest.raises(CalibrantError, match="tensorrt") as failure:
            rerun(target=["ort-cpu", "tensorrt"], out=tmp_path / "{target}/int8.onnx")
    finally:
        progress.listeners.remove(block_the_second)
    assert (failure.value.exit_code, failure.value.result.status) == (1, "error")
    assert {path: path.read_bytes() for path in kept.parent.iterdir()} == {kept: b"the model in service"}


def test_a_model_too_large_for_one_file_is_written_and_logged_with_its_weights(tiny_run, rerun, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "ONE_FILE_LIMIT", 8192)
    result, x = rerun(), tiny_samples(4)["x"]
    expected = predict(tiny_run[0].out, x)
    (weights,) = tmp_path.glob("int8.onnx.*.data")
    assert result.out.stat().st_size < 8192 <= weights.stat().st_size
    np.testing.assert_array_equal(predict(result.out, x), expected)
    assert not list(tmp_path.glob(".calibrant*"))

    monkeypatch.setenv("MLFLOW_TRACKING_URI", result.tracking_uri)
    np.testing.assert_array_equal(mlflow.pyfunc.load_model(result.model_uri).predict({"x": x})["logits"], expected)


def test_prefect_shows_the_true_graph_a_summary_and_a_link(tiny_run, prefect):
    from prefect import get_client
    from prefect.client.schemas.filters import ArtifactFilter, FlowRunFilter, LogFilter

    job, result = tiny_run
    flow_run = MlflowClient(result.tracking_uri).get_run(result.mlflow_run_id).data.tags["prefect.flow_run_id"]
    stages = ["Inputs", "Passes", "Calibration", "Fit", "Search", "Gate", "publish", "write-model"]
    expected = {*step_names(job)["ort-cpu"], *stages}
    with get_client(sync_client=True) as client:
        ending = client.read_flow_run(flow_run).state
        log = [line.message for line in client.read_logs(LogFilter(flow_run_id={"any_": [flow_run]}))]
        # The server records task runs in batches.
        for _ in range(120):
            runs = client.read_task_runs(flow_run_filter=FlowRunFilter(id={"any_": [flow_run]}))
            if {run.name for run in runs if run.state and run.state.is_completed()} == expected:
                break
            time.sleep(0.25)
        (summary,) = client.read_artifacts(artifact_filter=ArtifactFilter(flow_run_id={"any_": [flow_run]}))

    names = {run.id: run.name for run in runs}
    parents, within = (
        {run.name: {names[edge.id] for edge in run.task_inputs.get(kind, [])} for run in runs}
        for kind in ("wait_for", "__parents__")
    )
    assert set(parents) == expected
    assert {name for name in expected if not within[name]} == set(stages)
    assert all(parents[later] == {earlier} for earlier, later in pairwise(stages))
    assert within["raise-opset"] == {"Passes"} and within["verdict"] == {"Gate"}
    assert parents["load-model"] == set()
    assert parents["raise-opset"] == {"inline-functions"}
    assert parents["calibrate"] == {"check-passes", "plan"}
    assert parents["accuracy"] == {"emit", "reference"}
    assert len(parents["check-passes"]) == 2

    said = {run.name: run.state.message for run in runs}
    assert said["plan"].startswith("plan: 2 layers") and "no change" in said["inline-functions"]
    assert any(result.run_url in line for line in log) and any("2 static layers" in line for line in log)
    assert ending.is_completed() and ending.message.startswith("Passed") and str(job.out) in ending.message
    assert "Passed" in summary.data and f"({result.run_url})" in summary.data
    assert str(job.out) in html.unescape(summary.data)
