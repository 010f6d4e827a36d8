"""`calibrant trigger`: asks the Prefect server for a run of a served job."""

import time
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from calibrant.errors import InputError
from calibrant.flows.serve.timetable import GC_FLOW, GC_NAME, JOB_FLOW, deployment_name, run_name
from calibrant.servers.prefect_server import connected, reaching_prefect
from calibrant.servers.prefect_settings import users_server
from calibrant.store.locks import is_held
from calibrant.store.served import notice_file, served
from calibrant.tasks.states import FAILURES, GATE_FAILED, UNCHANGED

POLL_SECONDS = 0.2
STATUSES = {"Completed": "passed", UNCHANGED: "unchanged", GATE_FAILED: "failed"}


@dataclass(frozen=True)
class Ending:
    flow_run_id: str
    status: str
    message: str
    exit_code: int


def trigger_job(job_name: str, home: Path, *, wait: bool, force: bool) -> Ending:
    name = deployment_name(job_name)
    with nullcontext() if users_server() else connected(home, _server_of(name, home)):
        from prefect import get_client
        from prefect.client.schemas.filters import DeploymentFilter, FlowFilter

        with reaching_prefect(), get_client(sync_client=True) as client:
            found = client.read_deployments(
                flow_filter=FlowFilter.model_validate({"name": {"any_": [JOB_FLOW, GC_FLOW]}}),
                deployment_filter=DeploymentFilter.model_validate({"name": {"any_": [name]}}),
            )
            if not found:
                raise InputError(f"The Prefect server has no job {name!r}. Give its file to `calibrant serve`.")
            parameters = {"force": True} if force and name != GC_NAME else {}
            run = client.create_flow_run_from_deployment(
                found[0].id, parameters=parameters, name=run_name(name, datetime.now())
            )
            if not wait:
                return Ending(str(run.id), "scheduled", f"Started the run {run.name}.", 0)
            while not ((state := client.read_flow_run(run.id).state) and state.is_final()):
                time.sleep(POLL_SECONDS)
    exit_code = next(
        (code for code, failure in FAILURES.items() if failure == state.name), int(not state.is_completed())
    )
    return Ending(str(run.id), STATUSES.get(str(state.name), "error"), state.message or str(state.name), exit_code)


def _server_of(name: str, home: Path) -> str:
    while not (addresses := served(home)) and is_held(notice_file(home)):
        time.sleep(POLL_SECONDS)
    if not (addresses and addresses.prefect):
        raise InputError(
            f"No Prefect server is up for {home}. Start `calibrant serve JOB.yaml`, or set PREFECT_API_URL."
        )
    if name not in addresses.jobs:
        raise InputError(f"{name!r} is not served. The served jobs are: {', '.join(addresses.jobs) or 'none'}.")
    return addresses.prefect
