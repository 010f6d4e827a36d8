"""One MLflow store, used by several runs and people."""

import json
import socket
from pathlib import Path

import pytest
from sqlalchemy import event, text
from sqlalchemy.orm import Session
from support.serving import mlflow_of

from calibrant.config.loading import load_job
from calibrant.tracking.runs import log_dataset, open_run
from calibrant.tracking.stale import close_stale_runs

DATASET = ("data", Path("a" * 64), "calibration", 3)


@pytest.fixture
def client(home):
    return mlflow_of(home)


def test_two_runs_log_a_new_dataset_at_once(client):
    first, second = (client.create_run("0").info.run_id for _ in range(2))
    waiting = [second]

    def come_between(*_):
        if waiting:
            log_dataset(client, waiting.pop(), *DATASET)

    event.listen(Session, "before_flush", come_between)
    try:
        log_dataset(client, first, *DATASET)
    finally:
        event.remove(Session, "before_flush", come_between)
    assert not waiting
    assert [len(client.get_run(run).inputs.dataset_inputs) for run in (first, second)] == [1, 1]


def test_a_stale_run_that_we_may_not_change_is_left_alone(client, store):
    theirs, ours = (client.create_run("0", 1, {"calibrant.host": "gone"}).info.run_id for _ in range(2))
    client.create_run("0", tags={"calibrant.host": socket.gethostname()})
    refuse = f"BEFORE UPDATE ON runs WHEN old.run_uuid = '{theirs}' BEGIN SELECT raise(ABORT, 'not yours'); END"
    with client._tracking_client.store.engine.begin() as database:
        database.execute(text(f"CREATE TRIGGER permissions {refuse}"))
    assert close_stale_runs(client, store) == [ours]


@pytest.mark.parametrize("name", ["x[0]", "/in//put", "é" * 300])
def test_any_tensor_name_can_be_in_the_settings(client, store, name):
    job = load_job(None, {"model": "m.onnx", "data": "d.npz", "reading.constants": {name: 1}})
    run = client.get_run(open_run(client, store, name="job", job=job, tags={}, started=1).mlflow_run_id)
    assert list(json.loads(run.data.params["reading.constants"])) == [name]
