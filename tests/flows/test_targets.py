"""A job of two targets, of which one fails."""

import pytest
from support.flow import write_tiny_job
from support.serving import mlflow_of

from calibrant.config.loading import load_job
from calibrant.errors import GateError
from calibrant.flows.launch import launch


def test_no_target_is_registered_unless_all_pass_and_each_keeps_its_notes(tmp_path, home, prefect):
    targets = ["tensorrt", "ort-cpu"]
    # Only `ort-cpu` is gated on its speed, and nothing is this fast.
    settings = {"precision": "auto", "gate.min_speedup": 1000, "registry": "tiny"}
    with pytest.raises(GateError) as failure:
        launch(load_job(write_tiny_job(tmp_path, home=home, target=targets, **settings)))
    passed, failed = failure.value.result.outcomes
    assert (passed.status, failed.status) == ("passed", "failed")
    assert mlflow_of(home).search_registered_models() == []
    for word in ("TensorRT", "not registered"):
        assert [word in " ".join(each.notes) for each in (passed, failed)] == [True, False]
    assert (passed.oldest_runtime, failed.oldest_runtime) == (None, "1.20")
