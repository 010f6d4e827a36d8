"""The other end of `Tracker`: `python -m calibrant.tracking.worker HOME`."""

import json
import os
import pkgutil
import sys
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from pydantic_core import to_json

from calibrant.errors import exit_code_of, explain
from calibrant.imports import quick_imports
from calibrant.store.claims import ClaimingStore
from calibrant.tracking.location import home_database, tracking_uri

# By MLflow's defaults, a server that is down is tried for four minutes.
PATIENCE = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "3", "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1"}


def main(home: Path) -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb", buffering=0)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    os.environ.update(PATIENCE | dict(os.environ))
    with quick_imports():
        from calibrant.tracking import client, runs

        connect, store = cache(partial(client.connect, home)), ClaimingStore(home)
        # The home's own database is opened while the parent is still starting. A failure comes again with a request.
        if tracking_uri(home) == home_database(home):
            with suppress(Exception):
                connect()
    for line in sys.stdin.buffer:
        try:
            function, arguments = json.loads(line)
            answer = to_json({"result": pkgutil.resolve_name(function)(connect(), store, **arguments)})
        except Exception as error:
            answer = to_json({"error": explain(error), "exit_code": exit_code_of(error)})
        with suppress(BrokenPipeError):
            answers.write(answer + b"\n")
    # The pipe closes when the parent ends, even by `kill -9`.
    for run_id in runs.unfinished:
        connect().set_terminated(run_id, "KILLED")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    # The parent waits for this, and taking MLflow's modules apart takes a third of a second.
    os._exit(0)
