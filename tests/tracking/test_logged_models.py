"""A model is in MLflow once, and for as long as a run or a version needs it."""

import shutil
from functools import partial

import pytest
from support.serving import mlflow_of

from calibrant.config.operations import RetentionOptions
from calibrant.flows.launch import launch
from calibrant.store.objects import Store
from calibrant.tracking.contents import gather
from calibrant.tracking.location import artifacts_folder, home_database
from calibrant.tracking.logged_models import log_once, unneeded_models
from calibrant.tracking.relocation import follow_home
from calibrant.tracking.retention import sweep_home


@pytest.fixture
def home(tiny_run, tmp_path, monkeypatch):
    copy = shutil.copytree(tiny_run[0].home, tmp_path / "home")
    follow_home(copy)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", home_database(copy))
    return copy


def copies(home):
    return list(artifacts_folder(home).rglob("model.onnx"))


def new_run(client, experiment="1"):
    return client.create_run(experiment, tags={"calibrant.job": 'a/b: "c"', "calibrant.target": "ort-cpu"})


def test_a_repeat_shares_the_copy_and_gc_frees_it_only_on_request(tiny_run, home, prefect):
    job, first = tiny_run
    again = launch(job.model_copy(update={"home": home, "out": None}))
    assert (again.model_uri, len(copies(home))) == (first.model_uri, 1)
    assert sweep_home(home, RetentionOptions.of(None, 1), with_models=True).removed_runs == 1
    assert len(copies(home)) == 1
    sweep_home(home, RetentionOptions.of(None, 0))
    assert len(copies(home)) == 1
    sweep_home(home, RetentionOptions.of(None, 0), with_models=True)
    assert not copies(home) and not mlflow_of(home).search_logged_models(["1"])


def test_what_a_version_or_another_home_needs_stays(tiny_run, home, tmp_path, monkeypatch):
    result, client, store = tiny_run[1], mlflow_of(home), Store(home)
    unneeded = partial(unneeded_models, client, store, kept_runs=["of-another-store"])
    client.create_logged_model("1", "logged by hand")
    assert unneeded() == [copies(home)[0].parents[1]]

    client.create_registered_model("net")
    for source in (result.model_uri, str(copies(home)[0].parent)):
        version = client.create_model_version("net", source).version
        assert not unneeded()
        client.delete_model_version("net", version)
    assert unneeded()
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_REGISTRY_URI", home_database(tmp_path))
        assert not unneeded()

    model = gather(store, result, tmp_path / "files").model
    log_once(client, Store(tmp_path / "another home"), new_run(client), model)
    assert len(copies(home)) == 1 and not unneeded()


def test_a_copy_that_was_cut_short_is_not_used_again(tiny_run, home, tmp_path):
    result, client, store = tiny_run[1], mlflow_of(home), Store(home)
    # MLflow remembers where a model's files are, so this one must be new to this process.
    experiment = client.create_experiment("other", artifacts_folder(home).as_uri())

    def log(name):
        model = gather(store, result, tmp_path / name).model
        model_id = log_once(client, store, new_run(client, experiment), model)
        return next(path for path in copies(home) if model_id in path.parts)

    log("first").write_bytes(b"")
    assert log("second").read_bytes() == tiny_run[0].out.read_bytes()
