"""What a scheduled job keeps in MLflow: its drift, and the inputs that it last saw through."""

import time
from typing import TYPE_CHECKING, NamedTuple

from calibrant.records import Ref
from calibrant.store.documents import get_table
from calibrant.store.objects import Store
from calibrant.tracking.location import run_url

if TYPE_CHECKING:
    from mlflow import MlflowClient

JOB_TAG, INPUTS_TAG = "calibrant.schedule", "calibrant.inputs"


class Settled(NamedTuple):
    run_id: str
    url: str | None
    inputs: str | None
    error: str | None


def last_settled(client: MlflowClient, store: Store, *, experiment: str, job: str) -> Settled | None:
    """The job's latest run that got as far as a decision. `job` is a digest, so it needs no quoting."""
    from calibrant.tracking.client import experiment_id

    experiments, condition = [experiment_id(client, store.home, experiment)], f"tags.`{JOB_TAG}` = '{job}'"
    for run in client.search_runs(experiments, condition, max_results=1, order_by=["attributes.start_time DESC"]):
        url = run_url(store.home, run.info.experiment_id, run.info.run_id)
        return Settled(run.info.run_id, url, run.data.tags.get(INPUTS_TAG), run.data.tags.get("calibrant.error"))
    return None


def mark_settled(client: MlflowClient, store: Store, *, run_id: str, job: str, inputs: str) -> None:
    client.set_tag(run_id, INPUTS_TAG, inputs)
    client.set_tag(run_id, JOB_TAG, job)


def log_drift(client: MlflowClient, store: Store, *, run_id: str, drift: Ref) -> None:
    from mlflow.entities import Metric

    table = get_table(store, drift).sort_by([("clipped_share", "descending")])
    shares, now = table["clipped_share"].to_pylist() or [0.0], int(time.time() * 1000)
    figures = {"drift_max_clipped_share": shares[0], "drift_mean_clipped_share": sum(shares) / len(shares)}
    client.log_batch(run_id, metrics=[Metric(name, value, now, 0) for name, value in figures.items()])
    client.log_table(run_id, table.to_pydict(), "drift.json")
