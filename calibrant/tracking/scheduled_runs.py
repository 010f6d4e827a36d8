"""What a scheduled job keeps in MLflow: its drift, and the inputs that it last saw through.

These functions run in the tracker's process.
"""

import time

from mlflow import MlflowClient
from mlflow.entities import Metric

from calibrant.records import Ref
from calibrant.store.documents import get_table
from calibrant.store.objects import Store
from calibrant.tracking.client import experiment_id

JOB_TAG, INPUTS_TAG = "calibrant.schedule", "calibrant.inputs"


def last_settled(client: MlflowClient, store: Store, *, experiment: str, job: str) -> dict[str, str | None] | None:
    """The job's latest run that got as far as a decision. `job` is a digest, so it needs no quoting."""
    runs = client.search_runs(
        [experiment_id(client, store.home, experiment)],
        f"tags.`{JOB_TAG}` = '{job}'",
        max_results=1,
        order_by=["attributes.start_time DESC"],
    )
    if not runs:
        return None
    tags = runs[0].data.tags
    return {"run_id": runs[0].info.run_id, "inputs": tags.get(INPUTS_TAG), "error": tags.get("calibrant.error")}


def mark_settled(client: MlflowClient, store: Store, *, run_id: str, job: str, inputs: str) -> None:
    client.set_tag(run_id, INPUTS_TAG, inputs)
    client.set_tag(run_id, JOB_TAG, job)


def log_drift(client: MlflowClient, store: Store, *, run_id: str, drift: Ref) -> None:
    table = get_table(store, drift).sort_by([("clipped_share", "descending")])
    shares, now = table["clipped_share"].to_pylist() or [0.0], int(time.time() * 1000)
    figures = {"drift_max_clipped_share": shares[0], "drift_mean_clipped_share": sum(shares) / len(shares)}
    client.log_batch(run_id, metrics=[Metric(name, value, now, 0) for name, value in figures.items()])
    client.log_table(run_id, table.to_pydict(), "drift.json")
