import subprocess
import sys
from dataclasses import fields

from calibrant.config.loading import load_job
from calibrant.flows.dry_run import step_names
from calibrant.store.runs import Artifacts

JOB = {"model": "a.onnx", "data": "a.npz"}


def test_each_target_has_the_steps_that_it_has_alone():
    targets = ["tensorrt", "ort-cpu"]
    together = step_names(load_job(None, JOB | {"target": targets}))
    assert together == {name: step_names(load_job(None, JOB | {"target": name}))[name] for name in targets}
    assert set(together["ort-cpu"]) - set(together["tensorrt"]) == {
        "skip-padding",
        "skip-unpooled-padding",
        "fuse-rotary",
        "fuse-attention",
        "share-keys",
    }


def test_each_field_of_the_artifacts_is_a_step():
    names = step_names(load_job(None, JOB | {"eval": "b.npz"}))["ort-cpu"]
    assert {field.name.replace("_", "-") for field in fields(Artifacts)} - set(names) == {"drift"}


def test_plan_imports_nothing_slow():
    code = "import sys; from calibrant.cli.main import main; main(['plan', 'a.onnx', '--data', 'a.npz']); "
    printed = subprocess.check_output([sys.executable, "-P", "-c", code + "print(*sys.modules)"], text=True)
    assert ". verdict" in printed
    assert not {"numpy", "onnx", "prefect", "mlflow"} & set(printed.splitlines()[-1].split())
