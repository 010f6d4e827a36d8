import html
import json
from pathlib import Path

import mlflow
import numpy as np
import onnx
import pytest
import yaml
from mlflow import MlflowClient
from support.flow import CLASSES, WIDTH, tiny_model, tiny_samples

from calibrant.results import Check
from calibrant.tracking.description import description
from calibrant.tracking.location import run_url


@pytest.fixture
def logged(tiny_run, monkeypatch):
    """The tiny run as MLflow has it, and the folder of its files."""
    result = tiny_run[1]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", result.tracking_uri)
    run = MlflowClient().get_run(result.mlflow_run_id)
    return run, Path(run.info.artifact_uri.removeprefix("file://"))


def test_a_run_has_the_settings_the_metrics_the_digests_and_the_cpu(tiny_run, logged):
    (job, result), (run, _) = tiny_run, logged
    assert (run.info.status, run.info.run_name) == ("FINISHED", f"tiny {run.info.run_id[:6]}")
    assert run.data.params.items() >= {"model": job.model[0], "precision": "static", "gate.max_kl": "0.025"}.items()
    assert run.data.metrics.items() >= (result.metrics | {"passed": 1}).items()
    assert {"kl", "top1_agreement", "cosine", "sqnr_db", "latency_int8_ms", "size_ratio"} <= set(result.metrics)
    assert run.data.tags["cpu.features"]
    assert run.data.tags["calibrant.digest.data"] == result.step("load-data").path.stem
    (data,) = run.inputs.dataset_inputs
    assert run.data.tags["calibrant.digest.data"].startswith(data.dataset.digest)


def test_a_run_has_each_steps_graph_without_its_large_weights_and_the_statistics(tiny_run, logged):
    (_, result), (_, folder) = tiny_run, logged
    steps = json.loads((folder / "steps.json").read_text())
    assert [step["artifact"] for step in steps] == [step.artifact for step in result.steps]
    for step in steps:
        if step["artifact"].endswith(".onnx"):
            file = folder / step["files"][0]
            assert onnx.load(file, load_external_data=False).graph.node
            assert file.stat().st_size < 16384
    graphs = list(folder.rglob("*.onnx"))
    assert all(path.name.endswith(".no-weights.onnx") for path in graphs)
    assert len({path.read_bytes() for path in graphs}) == len(graphs)
    assert result.model_uri.removeprefix("models:/") in (folder / "model.md").read_text()
    names = {path.name.partition("-")[2] for path in (folder / "steps").iterdir()}
    assert {"merge-statistics.ranges.parquet", "fit.scales.parquet", "search.json", "verdict.json"} <= names
    assert "<html" in (folder / "report.html").read_text()
    assert yaml.safe_load((folder / "job.yaml").read_text())["name"] == "tiny"


def test_the_description_has_the_verdict_the_figures_and_the_file(tiny_run, logged):
    verdict, figures, file, *_ = html.unescape(logged[0].data.tags["mlflow.note.content"]).split("  \n")
    assert verdict.startswith("**Passed** · [Report](#/")
    assert figures.startswith(f"SQNR **{tiny_run[1].metrics['sqnr_db']:.1f} dB**")
    assert file == f"**File:** {tiny_run[0].out}"


def test_a_description_of_endless_failures_fits_in_a_tag(tiny_run, logged):
    checks = [Check(name=f"check{number}", passed=False, message="[" * 9000) for number in range(99)]
    text = description(logged[0], tiny_run[1].model_copy(update={"status": "failed", "checks": checks}))
    assert len(text) < 8000 and "[Report]" in text and "**Source:**" in text


def test_samples_are_logged_by_row_number_and_never_by_content(tiny_run, logged):
    rows = json.loads((logged[1] / "rows.json").read_text())
    numbers = sorted(rows["statistics"] + rows["choosing"] + rows["gate"])
    assert numbers == list(range(numbers[0], numbers[0] + 200))
    everything = b"".join(path.read_bytes() for path in (tiny_run[0].home / "mlflow").rglob("*") if path.is_file())
    assert not any(row[:4].tobytes() in everything for row in tiny_samples()["x"])


def test_the_logged_model_is_the_file_that_passed_and_predicts_with_its_signature(tiny_run, logged, tmp_path):
    job, result = tiny_run
    folder = Path(mlflow.artifacts.download_artifacts(result.model_uri, dst_path=str(tmp_path)))
    assert (folder / "model.onnx").read_bytes() == job.out.read_bytes()
    assert mlflow.onnx.load_model(result.model_uri) == onnx.load(job.out)
    model = mlflow.pyfunc.load_model(result.model_uri)
    assert [(spec.name, spec.shape) for spec in model.metadata.signature.inputs] == [("x", (-1, WIDTH))]
    assert model.predict(tiny_samples(3))["logits"].shape == (3, CLASSES)
    with pytest.raises(mlflow.MlflowException, match="Shape"):
        model.predict({"x": np.zeros((3, 5), np.float32)})


def test_the_flavor_is_described_as_mlflow_describes_it(tiny_run, logged, tmp_path):
    ours = Path(mlflow.artifacts.download_artifacts(tiny_run[1].model_uri, dst_path=str(tmp_path / "ours")))
    mlflow.onnx.save_model(
        tiny_model(),
        theirs := tmp_path / "theirs",
        pip_requirements=(ours / "requirements.txt").read_text().split(),
        onnx_execution_providers=["CPUExecutionProvider"],
        save_as_external_data=False,
    )
    assert mlflow.models.Model.load(ours).flavors == mlflow.models.Model.load(theirs).flavors
    assert {path.name for path in ours.iterdir()} == {path.name for path in theirs.iterdir()}


@pytest.mark.parametrize(
    ("uri", "page"),
    [
        ("", "http://127.0.0.1:5000/#/experiments/1/runs/abc"),
        ("https://me:secret@mlflow.invalid/", "https://mlflow.invalid/#/experiments/1/runs/abc"),
        ("postgresql://me:secret@database.invalid/mlflow", None),
    ],
)
def test_a_runs_page(tmp_path, monkeypatch, uri, page):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    assert run_url(tmp_path, "1", "abc") == page
