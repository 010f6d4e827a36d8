"""Jobs whose source is in the registry, run through the scheduled flow."""

import mlflow
import numpy as np
import onnx
import pytest
from support.flow import tiny_model, tiny_samples, write_tiny_job
from support.serving import mlflow_of, mlflow_runs

from calibrant.config.operations import RetentionOptions
from calibrant.errors import InputError
from calibrant.flows.scheduled import job_flow
from calibrant.store.objects import Store
from calibrant.tracking.location import home_database
from calibrant.tracking.registry import fetch_model, note_registration
from calibrant.tracking.retention import sweep_home


@pytest.fixture
def client(home, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", home_database(home))
    return mlflow_of(home)


@pytest.fixture
def publish(client, tmp_path):
    """Registers an FP32 model as its users would, and gives it the alias `prod`."""
    client.create_registered_model("net")

    def publish_seed(seed):
        folder = tmp_path / f"logged-{seed}"
        mlflow.onnx.save_model(tiny_model(seed), folder, pip_requirements=[])
        client.set_registered_model_alias("net", "prod", client.create_model_version("net", str(folder)).version)

    return publish_seed


def first_weight(path):
    return onnx.numpy_helper.to_array(onnx.load(path).graph.initializer[0])


def test_an_alias_is_resolved_each_time_and_a_damaged_copy_is_fetched_again(client, publish, home):
    publish(0)
    store = Store(home)
    weights = first_weight(fetch_model(client, store, uri="models:/net@prod"))
    publish(1)
    assert not np.array_equal(first_weight(fetch_model(client, store, uri="models:/net@prod")), weights)
    for path in store.root.glob("downloads/*/model/*.data"):
        path.write_bytes(bytes(path.stat().st_size))
    assert np.array_equal(first_weight(fetch_model(client, store, uri="models:/net/1")), weights)


@pytest.mark.parametrize("address", ["net@dev", "net/7", "other@prod", "other/latest", "net", "net/", "a/b/c", ""])
def test_an_address_that_names_nothing_is_bad_input(client, publish, home, address):
    publish(0)
    with pytest.raises(InputError, match="MLflow has no model"):
        fetch_model(client, Store(home), uri=f"models:/{address}")


def test_a_model_of_another_flavor_is_bad_input(client, home, tmp_path):
    mlflow.models.Model(flavors={"sklearn": {}}).save(tmp_path / "MLmodel")
    client.create_registered_model("forest")
    client.create_model_version("forest", str(tmp_path))
    with pytest.raises(InputError, match="ONNX flavor"):
        fetch_model(client, Store(home), uri="models:/forest/1")


def test_without_a_metric_fidelity_decides_until_the_source_changes(client, publish, home, tmp_path, prefect):
    def run():
        return job_flow(str(job), str(home), return_state=True).message

    def serving():
        return int(client.get_model_version_by_alias("tiny-int8", "champion").version)

    job = write_tiny_job(tmp_path, model="models:/net@prod", eval="eval.npz")
    np.savez(tmp_path / "eval.npz", **tiny_samples(seed=5))
    publish(0)
    assert "Version 1 of tiny-int8 takes" in run()

    # Scales that are fitted to wider data round the gate's rows more coarsely.
    np.savez(tmp_path / "data.npz", x=2 * tiny_samples()["x"])
    assert "does not take the alias champion: its error against FP32" in run()
    assert serving() == 1

    publish(1)
    assert "takes the alias champion: it comes from a new source model" in run()
    assert serving() == 3
    last = mlflow_runs(home)[-1]
    drift = mlflow.artifacts.load_dict(f"{last.info.artifact_uri}/drift.json")
    assert dict(drift["data"])["x"] == pytest.approx(last.data.metrics["drift_max_clipped_share"], abs=0.2)
    assert dict(drift["data"])["x"] > 0.01

    first, second, _ = (run.info.run_id for run in mlflow_runs(home))
    for version in "12":
        client.delete_model_version("tiny-int8", version)
    note_registration(Store(home), first, "http://another-registry.test")
    swept = sweep_home(home, RetentionOptions.of(None, 0))
    assert (swept.kept_runs, swept.removed_runs) == (2, 1)
    assert not (home / "store" / "runs" / f"{second}.json").exists()
