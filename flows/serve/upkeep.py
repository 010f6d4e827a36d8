"""Keeps the Prefect server's records true when processes are killed or runs fall behind."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any, cast
from uuid import UUID

from prefect.client.orchestration import PrefectClient
from prefect.client.schemas.actions import GlobalConcurrencyLimitUpdate
from prefect.client.schemas.filters import FlowFilter, FlowRunFilter
from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.sorting import FlowRunSort
from prefect.states import Crashed

from calibrant.flows.serve.timetable import COMMAND_FLOW, GC_FLOW, JOB_FLOW, run_name
from calibrant.store.claims import ClaimingStore

NAMED_AHEAD = 3
# Prefect's limit.
DELETED_AT_ONCE = 50
WAITING = {"type": {"any_": ["SCHEDULED"]}}
STARTED = {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}}


async def recover(client: PrefectClient, served: list[UUID], home: Path) -> None:
    """After a `serve` that was killed, its runs seem to go on and to hold their slots, and its schedules are live."""
    for run in await _runs(client, [JOB_FLOW, GC_FLOW], {"state": STARTED}):
        if run.work_pool_id is None:
            await _crash(client, run)
    # Runs that waited when the home was moved or copied would write to its old place.
    for run in await _runs(client, [JOB_FLOW, GC_FLOW], {"state": WAITING}):
        if run.work_pool_id is None and run.parameters.get("home") != str(home):
            await client.delete_flow_run(run.id)
    for deployment in await client.read_deployments(flow_filter=_flows([JOB_FLOW, GC_FLOW])):
        if deployment.id in served and (limit := deployment.global_concurrency_limit):
            await client.update_global_concurrency_limit(limit.name, GlobalConcurrencyLimitUpdate(active_slots=0))
        elif deployment.work_pool_name is None and not deployment.paused:
            await client.pause_deployment(deployment.id)


async def close_killed_commands(client: PrefectClient, store: ClaimingStore) -> None:
    """A run holds its lease from before its flow starts, so one that is older than every lease is dead."""
    oldest = datetime.fromtimestamp(store.busy_since() - 1, UTC)
    for run in await _runs(client, [COMMAND_FLOW], {"state": STARTED, "expected_start_time": {"before_": oldest}}):
        await _crash(client, run)


async def drop_backlog(client: PrefectClient, deployments: list[UUID]) -> None:
    """Of the scheduled runs that a long run or a pause has made late, one is enough: all would read the same data."""
    for deployment in deployments:
        overdue = {
            "deployment_id": {"any_": [deployment]},
            "state": WAITING,
            "expected_start_time": {"before_": datetime.now(UTC)},
        }
        late = [str(run.id) for run in await _runs(client, [JOB_FLOW, GC_FLOW], overdue) if run.auto_scheduled]
        for first in range(1, len(late), DELETED_AT_ONCE):
            # The server checks the state again, as the runner may have started one of them since.
            waiting = {"id": {"any_": late[first : first + DELETED_AT_ONCE]}, "state": WAITING}
            await client.request("POST", cast(Any, "/flow_runs/bulk_delete"), json={"flow_runs": waiting})


async def name_upcoming(client: PrefectClient, deployments: dict[UUID, str]) -> None:
    """Prefect's scheduler gives them random names. Only the next few are renamed: a short interval has hundreds."""
    for deployment, title in deployments.items():
        upcoming = {"deployment_id": {"any_": [deployment]}, "state": WAITING}
        for run in await _runs(client, [JOB_FLOW, GC_FLOW], upcoming, NAMED_AHEAD):
            name = run_name(title, run.expected_start_time) if run.expected_start_time else run.name
            if run.auto_scheduled and run.name != name:
                await client.set_flow_run_name(run.id, name)


async def _runs(
    client: PrefectClient, flows: list[str], conditions: dict[str, object], limit: int | None = None
) -> list[FlowRun]:
    return await client.read_flow_runs(
        flow_filter=_flows(flows),
        flow_run_filter=FlowRunFilter.model_validate(conditions),
        sort=FlowRunSort.EXPECTED_START_TIME_ASC,
        limit=limit,
    )


def _flows(names: list[str]) -> FlowFilter:
    return FlowFilter.model_validate({"name": {"any_": names}})


async def _crash(client: PrefectClient, run: FlowRun) -> None:
    await client.set_flow_run_state(run.id, Crashed(message="Its process was killed."), force=True)
