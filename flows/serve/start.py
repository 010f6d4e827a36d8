"""`calibrant serve`: starts the servers that the environment does not name, and runs the schedules on them."""

import asyncio
import os
import signal
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from calibrant.errors import InputError, redact
from calibrant.flows.serve.timetable import GC_NAME, Timetable, deployment_name
from calibrant.servers.children import Child, usual_port
from calibrant.servers.mlflow_server import mlflow_server
from calibrant.servers.prefect_server import (
    connected,
    environment_with,
    plain_links,
    prefect_server,
    reaching_prefect,
    secret_file,
)
from calibrant.servers.prefect_settings import users_server
from calibrant.store.claims import ClaimingStore
from calibrant.store.served import NOTICE_VARIABLE, Served, notice_file, serving
from calibrant.tracking.location import tracking_uri

Tell = Callable[[str], object]
# Each run prints one line as it ends. Its full log is in Prefect's UI.
QUIET = {"PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL"}


def serve(timetable: Timetable, prefect_port: int | None, mlflow_port: int | None, tell: Tell) -> None:
    """Returns after Ctrl-C or SIGTERM."""
    home, store = timetable.home, ClaimingStore(timetable.home)
    prefect = mlflow = None
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), serving(home) as announce, ExitStack() as stack:
        if not (theirs := users_server() or ""):
            port = usual_port(4200) if prefect_port is None else prefect_port
            prefect = stack.enter_context(prefect_server(home, port, full=True))
        if not os.environ.get("MLFLOW_TRACKING_URI"):
            mlflow = stack.enter_context(mlflow_server(home, usual_port(5000) if mlflow_port is None else mlflow_port))
        stack.enter_context(environment_with(QUIET | plain_links(theirs) | {NOTICE_VARIABLE: str(notice_file(home))}))
        if prefect:
            stack.enter_context(connected(home, prefect.url))

        from calibrant.flows.serve.deployments import deployments_of
        from calibrant.flows.serve.runner import Schedules

        def when_ready() -> None:
            names = [deployment_name(job.name) for job in timetable.jobs.values()] + [GC_NAME] * bool(
                timetable.collection
            )
            announce(Served(prefect.url if prefect else None, mlflow.url if mlflow else None, names))
            tell(_greeting(home, names, prefect or theirs, mlflow))

        children = [child for child in (prefect, mlflow) if child]
        asyncio.run(Schedules(deployments_of(timetable), children, store if prefect else None, tell).run(when_ready))


def deploy(timetable: Timetable, work_pool: str, tell: Tell) -> None:
    """Leaves the jobs to the workers of a pool on the user's Prefect server."""
    if not users_server():
        raise InputError("A work pool lives on your own Prefect server. Name it in PREFECT_API_URL or a profile.")
    from prefect import get_client
    from prefect.exceptions import ObjectNotFound

    from calibrant.flows.serve.deployments import deployments_of

    deployments = deployments_of(timetable, work_pool)
    with reaching_prefect(), get_client(sync_client=True) as client:
        try:
            client.read_work_pool(work_pool)
        except ObjectNotFound:
            raise InputError(f"There is no work pool {work_pool!r}. Make it with `prefect work-pool create`.") from None
        for deployment in deployments:
            deployment.apply()
            tell(f"Deployed {deployment.name} to the work pool {work_pool}.")


def _greeting(home: Path, names: list[str], prefect: Child | str, mlflow: Child | None) -> str:
    login = f"Log in with the user:password in {secret_file(home)}\n" if isinstance(prefect, Child) or mlflow else ""
    return (
        f"Prefect: {prefect.url if isinstance(prefect, Child) else redact(prefect)}\n"
        f"MLflow:  {mlflow.url if mlflow else redact(tracking_uri(home))}\n"
        f"{login}Serving {', '.join(names) or 'no jobs'} from {home}. Ctrl-C stops."
    )
