"""Closes the MLflow runs whose processes died before they could."""

import logging
import socket
import time
from typing import TYPE_CHECKING

import psutil

from calibrant.store.objects import Store

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

# Another machine's processes cannot be seen, and a container's host name is gone with it.
LONGEST_RUN_SECONDS = 7 * 24 * 3600


def close_stale_runs(client: MlflowClient, store: Store) -> list[str]:
    """Gives the ids of the runs that it marked as killed."""
    from mlflow.exceptions import MlflowException

    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    running = client.search_runs(experiments, "attributes.status = 'RUNNING' and tags.`calibrant.host` != ''")
    closed = []
    for run_id in (run.info.run_id for run in running if not _is_alive(run)):
        try:
            client.set_terminated(run_id, "KILLED")
            closed.append(run_id)
        except MlflowException as error:
            # On a shared server it may be a colleague's, which we may see but not change.
            logging.warning("The stale run %s stays open: %s", run_id, error)
    return closed


def _is_alive(run: Run) -> bool:
    tags = run.data.tags
    is_recent = bool(time.time() - run.info.start_time / 1000 < LONGEST_RUN_SECONDS)
    if tags["calibrant.host"] != socket.gethostname():
        return is_recent
    try:
        process = psutil.Process(int(tags["calibrant.pid"]))
        is_same = abs(process.create_time() - float(tags["calibrant.started"])) < 2
        return is_same and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied, KeyError, ValueError:
        return is_recent
