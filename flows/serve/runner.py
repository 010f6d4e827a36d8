"""The loop of `calibrant serve`: Prefect's runner, and the care that unattended schedules need."""

import asyncio
import signal
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from uuid import UUID

import httpx
from prefect.client.orchestration import PrefectClient, get_client
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.runner import Runner

from calibrant.flows.serve import upkeep
from calibrant.servers.children import Child
from calibrant.servers.prefect_server import reaching_prefect
from calibrant.store.claims import ClaimingStore

POLL_SECONDS = 1
UPKEEP_SECONDS = 5
CHORE_SECONDS = 15


@asynccontextmanager
async def _if_it_answers() -> AsyncIterator[None]:
    """For chores that can be left undone. The client would try a server that is down for a minute."""
    with suppress(httpx.HTTPError, ObjectNotFound, TimeoutError):
        async with asyncio.timeout(CHORE_SECONDS):
            yield


class _Runner(Runner):
    def handle_sigterm(self, *args: object, **kwargs: object) -> None:
        """The runner takes SIGTERM for itself. Both signals must end `serve` the same way."""
        signal.raise_signal(signal.SIGINT)


@dataclass(frozen=True)
class Schedules:
    deployments: list[RunnerDeployment]
    children: list[Child]
    store: ClaimingStore | None
    """Given when the Prefect server is the home's own."""
    tell: Callable[[str], object]
    _stop: asyncio.Event = field(default_factory=asyncio.Event)

    async def run(self, when_ready: Callable[[], None]) -> None:
        """Runs until it is stopped or a child dies."""
        async with get_client() as client:
            with reaching_prefect():
                for child in self.children:
                    await asyncio.to_thread(child.wait_until_ready)
                runner, ids = await self._new_runner()
                if self.store:
                    await upkeep.recover(client, ids, self.store.home)
                await upkeep.drop_backlog(client, ids)
                asyncio.get_running_loop().add_signal_handler(signal.SIGINT, self._stop.set)
                signal.signal(signal.SIGTERM, runner.handle_sigterm)
                when_ready()
                await self._attend(client, runner, ids)
                # Prefect's runner gives up on a server that is away for some minutes.
                while not self._stop.is_set():
                    self.tell("Lost the Prefect server. Waiting for it.")
                    while await self._pause() and await client.api_healthcheck():
                        pass
                    if self._stop.is_set():
                        return
                    self.tell("The Prefect server is back.")
                    await self._attend(client, *await self._new_runner())
                async with _if_it_answers():
                    for deployment in ids:
                        await client.pause_deployment(deployment)

    async def _new_runner(self) -> tuple[Runner, list[UUID]]:
        limit = len(self.deployments) + 1
        runner = _Runner("calibrant", POLL_SECONDS, prefetch_seconds=0, limit=limit, pause_on_shutdown=False)
        return runner, [await runner.aadd_deployment(deployment) for deployment in self.deployments]

    async def _attend(self, client: PrefectClient, runner: Runner, ids: list[UUID]) -> None:
        """Until told to stop, or until the runner gives up. Either way its runs have ended by then."""
        names = dict(zip(ids, (deployment.name for deployment in self.deployments), strict=True))
        running = asyncio.create_task(runner.start(webserver=False))
        try:
            while await self._pause() and not running.done():
                async with _if_it_answers():
                    await upkeep.drop_backlog(client, ids)
                    if self.store:
                        await upkeep.close_killed_commands(client, self.store)
                    await upkeep.name_upcoming(client, names)
        finally:
            if runner.started:
                await runner.astop()
            else:
                running.cancel()
            await asyncio.gather(running, return_exceptions=True)

    async def _pause(self) -> bool:
        """Waits for the next round, and tells whether there is one."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._stop.wait(), UPKEEP_SECONDS)
        for child in self.children:
            child.check()
        return not self._stop.is_set()
