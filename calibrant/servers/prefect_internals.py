"""All that Calibrant uses of Prefect beyond its public API. Check it before raising the cap on Prefect's version."""

from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Receive, Scope, Send


def upgrade_database() -> None:
    import anyio
    from prefect.server.database.alembic_commands import alembic_upgrade

    anyio.run(lambda: anyio.to_thread.run_sync(alembic_upgrade))


def make_app(*, full: bool) -> ASGIApp:
    from prefect.server import api
    from prefect.server.api import server

    # FastAPI builds a router when a request first gets as far as it, so those that a run needs go first.
    needed = [module.router for module in (api.flows, api.flow_runs, api.logs, api.artifacts, api.events, api.admin)]
    server.API_ROUTERS = tuple(sorted(server.API_ROUTERS, key=lambda router: router not in needed))  # type: ignore[assignment]
    return _taking_turns_to_write(server.create_app(ephemeral=not full))


def _taking_turns_to_write(app: ASGIApp) -> ASGIApp:
    """A request's transaction waits for SQLite's write lock before it reads.

    One that reads first cannot wait, so a busy server would answer 503 to each request to make or delete a run.
    """
    from prefect.server.database.configurations import AioSqliteConfiguration

    begin, in_request = AioSqliteConfiguration.begin_transaction, ContextVar("in_request", default=False)

    def begin_transaction(self: Any, session: Any, with_for_update: bool = False) -> Any:
        return begin(self, session, with_for_update or in_request.get())

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        in_request.set(scope["type"] == "http")
        await app(scope, receive, send)

    AioSqliteConfiguration.begin_transaction = begin_transaction  # type: ignore[method-assign]
    return answer


def send_waiting_records() -> None:
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    # From a thread: where an event loop is running, as in a notebook, these would not wait.
    with ThreadPoolExecutor() as threads:
        for worker in (EventsWorker, APILogWorker):
            threads.submit(worker.drain_all)
