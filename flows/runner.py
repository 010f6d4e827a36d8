"""The loop of `calibrant serve`: Prefect's runner, and the care that unattended schedules need."""

import asyncio
import signal
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from uuid import UUID

import httpx
from prefect.client.orchestration import PrefectClient, get_client
from prefect.client.schemas.actions import GlobalConcurrencyLimitUpdate
from prefect.client.schemas.filters import FlowFilter, FlowRunFilter
from prefect.client.schemas.sorting import FlowRunSort
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.runner import Runner
from prefect.states import Crashed

from calibrant.errors import CalibrantError
from calibrant.flows.timetable import GC_FLOW, JOB_FLOW
from calibrant.services.children import Child
from calibrant.services.prefect_server import reaching_prefect
from calibrant.store.claims import ClaimingStore

POLL_SECONDS = 2
UPKEEP_SECONDS = 5
STARTED = {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}}


async def run_schedules(
    deployments: list[RunnerDeployment],
    children: list[Child],
    store: ClaimingStore | None,
    when_ready: Callable[[], None],
) -> None:
    """Runs until it is stopped or a child dies. `store` is given when the Prefect server is the home's own."""
    runner = Runner("calibrant", query_seconds=POLL_SECONDS, prefetch_seconds=0, limit=len(deployments) + 1)
    async with get_client() as client:
        with reaching_prefect():
            for child in children:
                await asyncio.to_thread(child.wait_until_ready)
            ids = [await runner.aadd_deployment(deployment) for deployment in deployments]
            if store:
                await _recover(client, ids)
        when_ready()
        # The runner takes SIGTERM, and ends its runs before it returns.
        signal.signal(signal.SIGINT, runner.handle_sigterm)
        running = asyncio.create_task(runner.start(webserver=False))
        try:
            while (await asyncio.wait([running], timeout=UPKEEP_SECONDS))[1]:
                for child in children:
                    child.check()
                # An outage is the runner's to report, and the next round makes up for this one.
                with suppress(httpx.HTTPError, ObjectNotFound):
                    await _drop_backlog(client, ids)
                    if store:
                        await _close_killed_commands(client, store)
        except CalibrantError:
            running.cancel()
            await asyncio.wait([running])
            raise
        running.result()


async def _recover(client: PrefectClient, deployments: list[UUID]) -> None:
    """Runs die with the `serve` that started them. The server kept their slots, but forgot when those expire."""
    await _crash(client, [JOB_FLOW, GC_FLOW], {"state": STARTED})
    for deployment in deployments:
        if limit := (await client.read_deployment(deployment)).global_concurrency_limit:
            await client.update_global_concurrency_limit(limit.name, GlobalConcurrencyLimitUpdate(active_slots=0))


async def _close_killed_commands(client: PrefectClient, store: ClaimingStore) -> None:
    """A run holds its lease from before its flow starts, so one that is older than every lease is dead."""
    oldest = datetime.fromtimestamp(store.busy_since() - 1, UTC)
    await _crash(client, [QUANTIZE_FLOW], {"state": STARTED, "expected_start_time": {"before_": oldest}})


async def _crash(client: PrefectClient, flows: list[str], conditions: dict[str, object]) -> None:
    for run in await client.read_flow_runs(
        flow_filter=FlowFilter.model_validate({"name": {"any_": flows}}),
        flow_run_filter=FlowRunFilter.model_validate(conditions),
    ):
        await client.set_flow_run_state(run.id, Crashed(message="Its process was killed."), force=True)


async def _drop_backlog(client: PrefectClient, deployments: list[UUID]) -> None:
    """Of the scheduled runs that a long run or a pause has made late, one is enough: all would read the same data."""
    for deployment in deployments:
        overdue = {
            "deployment_id": {"any_": [deployment]},
            "state": {"type": {"any_": ["SCHEDULED"]}},
            "expected_start_time": {"before_": datetime.now(UTC)},
        }
        runs = await client.read_flow_runs(
            flow_run_filter=FlowRunFilter.model_validate(overdue), sort=FlowRunSort.EXPECTED_START_TIME_ASC
        )
        for run in [run for run in runs if run.auto_scheduled][1:]:
            await client.delete_flow_run(run.id)
