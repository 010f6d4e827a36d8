"""Gives a run a Prefect server: the user's, the home's, or a private one."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from calibrant.errors import DISK_FULL, CalibrantError, explain, redact
from calibrant.servers.children import LOOPBACK, Child, server_child
from calibrant.servers.prefect_internals import send_waiting_records
from calibrant.servers.prefect_settings import users_server
from calibrant.store.locks import locked
from calibrant.store.served import prefect_folder, served

FULL_BELOW_BYTES = 1 << 20


def secret_file(home: Path) -> Path:
    """Holds the `user:password` that the home's servers ask for. Only its owner can read it."""
    path = prefect_folder(home) / "secret"
    with locked(path.with_suffix(".lock")):
        path.touch(0o600)
        if not path.stat().st_size:
            path.write_text(f"calibrant:{secrets.token_urlsafe(32)}")
    return path


@contextmanager
def prefect_server(home: Path, port: int = 0, *, full: bool = False) -> Iterator[Child]:
    """A server on the home's database. Only a full one has the UI and the scheduler."""
    folder = prefect_folder(home)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")} | {
        "PREFECT_HOME": str(folder),
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "PREFECT_SERVER_API_AUTH_STRING": secret_file(home).read_text().strip(),
    }
    flags = ["--full"] if full else []
    with server_child("calibrant.servers.prefect_app", port, folder, environment, *flags) as child:
        yield child


@contextmanager
def prefect_session(home: Path) -> Iterator[None]:
    """Points Prefect at a server. Enter it before importing Prefect, so that a private server starts meanwhile."""
    if url := users_server():
        with environment_with(plain_links(url)):
            yield
        return
    with ExitStack() as stack:
        addresses = served(home)
        url = (addresses and addresses.prefect) or stack.enter_context(prefect_server(home)).url
        stack.enter_context(connected(home, url))
        try:
            yield
        except CalibrantError as error:
            # All that the server says of a database that cannot grow is "Internal Server Error".
            if error.exit_code == 1 and shutil.disk_usage(home).free < FULL_BELOW_BYTES:
                error.args = (DISK_FULL,)
            raise


def plain_links(url: str) -> dict[str, str]:
    """Prefect logs a link to each run, and would make it from the server's address, password and all."""
    if redact(url) == url or os.environ.get("PREFECT_UI_URL"):
        return {}
    return {"PREFECT_UI_URL": redact(url).rstrip("/").removesuffix("/api")}


@contextmanager
def connected(home: Path, url: str) -> Iterator[None]:
    """Makes this process and its children clients of one of the home's servers."""
    settings = {
        "PREFECT_HOME": str(prefect_folder(home)),
        "PREFECT_API_URL": f"{url}/api",
        "PREFECT_API_AUTH_STRING": secret_file(home).read_text().strip(),
        # The first request waits for the server to start, and on a new home for its migrations.
        "PREFECT_API_REQUEST_TIMEOUT": "600",
        "PREFECT_CLIENT_CSRF_SUPPORT_ENABLED": "false",
        "PREFECT_CLIENT_SERVER_VERSION_CHECK_ENABLED": "false",
    }
    # A proxy must not see the secret, and could not reach our loopback anyway.
    direct = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), LOOPBACK]))
    with environment_with(settings | {"no_proxy": direct}):
        import prefect.settings

        # Prefect reads the environment once, and the caller may have imported it before.
        with prefect.settings.temporary_settings({getattr(prefect.settings, n): v for n, v in settings.items()}):
            try:
                yield
            finally:
                send_waiting_records()


@contextmanager
def reaching_prefect() -> Iterator[None]:
    """Turns the errors of a server that is down, or refuses us, into one message."""
    import httpx

    try:
        yield
    except httpx.HTTPError as error:
        reason = error.response.reason_phrase if isinstance(error, httpx.HTTPStatusError) else explain(error)
        raise CalibrantError(
            f"The Prefect server at {error.request.url.host}:{error.request.url.port or error.request.url.scheme} "
            f"failed: {reason}. Check that it is up, and its address and secret (`prefect config view`). "
            "Finished steps are kept."
        ) from error


@contextmanager
def environment_with(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)
