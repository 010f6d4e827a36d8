"""The other end of `Tracker`: `python -m calibrant.tracking.worker HOME`."""

import logging
import os
import sys
from contextlib import suppress
from functools import cache, partial
from multiprocessing.connection import Connection
from pathlib import Path

from calibrant.errors import InputError, TrackingError, explain
from calibrant.imports import quick_imports
from calibrant.store.claims import ClaimingStore
from calibrant.tracking.location import home_database, tracking_uri

# By MLflow's defaults, a server that is down is tried for four minutes.
PATIENCE = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "3", "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1"}


def main(home: Path) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    os.environ.update(PATIENCE | dict(os.environ))
    with quick_imports():
        from calibrant.tracking import client, onnx_flavor, runs  # noqa: F401 (loaded before they are needed)

        connect, store = cache(partial(client.connect, home)), ClaimingStore(home)
        # The home's own database is opened while the parent is still starting. A failure comes again with a request.
        if tracking_uri(home) == home_database(home):
            try:
                connect()
            except Exception:
                logging.exception("The home's database did not open.")
    # The pipe closes when the parent ends, even by `kill -9`.
    with suppress(EOFError, OSError), Connection(os.dup(sys.stdin.fileno())) as pipe:
        while True:
            function, arguments = pipe.recv()
            try:
                answer = function(connect(), store, **arguments)
            except Exception as error:
                logging.exception("%s failed.", function.__name__)
                answer = (InputError if isinstance(error, InputError) else TrackingError)(explain(error))
            pipe.send(answer)
    for run_id in runs.unfinished:
        connect().set_terminated(run_id, "KILLED")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    # The parent waits for this, and taking MLflow's modules apart takes a third of a second.
    os._exit(0)
