import shutil
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
from support.flow import tiny_samples
from support.judged import MARKUP, SHOWN

from calibrant.store.objects import Store
from calibrant.store.runs import all_runs, save_run


@pytest.fixture
def results(judged, tmp_path):
    """In a copy of the home, which a test may damage."""
    home, good, bad = judged
    shutil.copytree(home / "store", tmp_path / "artifacts" / "store")
    return good, bad


def test_runs_are_listed_and_found_by_job_id_or_age(command, results):
    good, bad = results
    listed = command("inspect", "--json").json["runs"]
    assert [(run["job"], run["verdict"]) for run in listed] == [("good", "passed"), ("bad", "failed")]
    for ref, result in (("good", good), (good.mlflow_run_id[:10], good), ("latest", bad)):
        assert command("inspect", ref, "--json").json["id"] == result.mlflow_run_id


def test_a_run_shows_its_layers_scales_and_faults(command, results):
    run = command("inspect", "bad", "--json").json
    assert [(layer["name"], layer["precision"]) for layer in run["layers"]] == [
        (MARKUP, "static"),
        ("second", "static"),
    ]
    (scale,) = (each for each in run["scales"] if each["variable"] == "x")
    assert -6 < scale["seen_low"] < -3 < 3 < scale["seen_high"] < 6
    assert run["layers_at_fault"][0] == MARKUP
    shown = command("inspect", "bad").stdout
    assert SHOWN in shown and "\x1b" not in shown
    assert "FAIL" in shown and "layers.exclude" in shown


def test_an_artifacts_lineage_by_step_digest_or_path(command, results):
    emitted = results[0].step("emit")
    facts = command("inspect", "good:emit", "--json").json
    steps = [each["step"] for each in facts["lineage"]]
    assert steps[0] == "load-model" and steps[-1] == "emit"
    assert steps.index("load-data") < steps.index("calibrate") < steps.index("fit")
    assert facts["graph"]["operators"]["MatMulInteger"] == 2
    for ref in (emitted.artifact[:12], emitted.artifact, facts["path"]):
        assert command("inspect", ref, "--json").json == facts


@pytest.mark.parametrize(("ref", "cause"), [("good:emitt", "Did you mean 'emit'"), ("nobody", "no file, run or")])
def test_unknown_references(command, results, ref, cause):
    done = command("inspect", ref)
    assert done.code == 2 and cause in done.stderr


def test_two_runs_differ_in_data_settings_and_metrics(command, results):
    diff = command("diff", "good", "bad", "--json").json
    assert (diff["same"], diff["inputs"]) == (False, ["eval"])
    assert [pair for name, pair in diff["settings"].items() if "min_int8_share" in name] == [[0.5, 0.95]]
    assert diff["metrics"]["kl"] == [result.metrics["kl"] for result in results]
    assert "min_int8_share" in command("diff", "good", "bad").stdout
    assert "the same model" in command("diff", "good", "good").stdout


def test_the_graphs_around_a_pass(command, results):
    diff = command("diff", "good:load-model", "good:remove-identities", "--json").json
    assert diff["operators"] == {"Identity": -1}
    assert "+2 MatMulInteger" in command("diff", results[0].model, "good").stdout


def test_a_passed_model_is_exported_whole(command, results):
    done = command("export", "good", "--out", "new/int8.onnx", "--json")
    assert (done.json["gate"], done.json["files"], done.stderr) == ("passed", ["new/int8.onnx"], "")
    assert command("diff", "good", "new/int8.onnx", "--json").json["same"]
    shutil.rmtree("artifacts")
    feeds = tiny_samples(4)
    outputs = [ort.InferenceSession(path).run(None, feeds)[0] for path in ("new/int8.onnx", results[0].model)]
    np.testing.assert_allclose(*outputs, atol=0.1)


def test_the_model_that_holds_an_alias_is_exported(command, judged):
    home, good, _ = judged
    assert command("export", "models:/tiny@champion", "--home", home, "--json").json["run"] == good.mlflow_run_id


def test_a_failed_model_is_refused_by_any_name(command, results):
    emitted = results[1].step("emit")
    for ref in ("bad", "latest:emit", emitted.artifact[:12], emitted.path):
        done = command("export", ref, "--out", "int8.onnx")
        assert done.code == 3 and "failed the gate: logits: KL" in done.stderr
    assert not Path("int8.onnx").exists()
    done = command("export", "bad", "--allow-failed", "--json")
    assert (done.code, done.json["gate"]) == (0, "failed") and "Warning" in done.stderr
    assert [path.name[:7] for path in Path().glob("*.onnx")] == ["failed-"]


def test_a_model_that_was_never_judged_is_refused(command, results):
    store = Store(Path("artifacts"))
    run = all_runs(store)[0]
    save_run(store, run.model_copy(update={"status": "error", "steps": run.steps[:-1]}))
    done = command("export", "good")
    assert done.code == 3 and "never judged" in done.stderr
    assert command("inspect", "good", "--json").json["checks"] == []


def test_a_failed_runs_float_graphs_and_report_are_exported(command, results):
    assert command("export", "bad:infer-shapes", "--json").json["gate"] is None
    assert command("export", "bad", "--out", "report.html").code == 0
    assert "Failed the gate" in Path("report.html").read_text(encoding="utf-8")
    assert "not a graph" in command("export", "bad:plan").stderr


def test_export_destroys_neither_the_source_nor_the_data(command, results):
    source = Path(results[0].model)
    for path in (source, source.with_name("data.npz")):
        before = path.read_bytes()
        assert command("export", "good", "--out", path).code == 2
        assert path.read_bytes() == before


@pytest.mark.parametrize("step", ["emit", "verdict"])
def test_damaged_artifacts_are_not_exported(command, results, step):
    path = Store(Path("artifacts")).path(results[0].step(step).artifact)
    path.chmod(0o644)
    path.write_bytes(path.read_bytes() + b" ")
    done = command("export", "good")
    assert done.code == 2 and "damaged" in done.stderr
    assert "damaged" in command("inspect", f"good:{step}").stdout
