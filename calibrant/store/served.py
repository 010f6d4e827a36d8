"""How other commands learn that `calibrant serve` is up on a home, and where its servers are."""

import json
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from calibrant.errors import InputError
from calibrant.store.locks import held_file, is_held, locked
from calibrant.store.objects import claim_folder

# Tells the runs that `serve` starts which file it holds.
NOTICE_VARIABLE = "CALIBRANT_SERVE_NOTICE"
GRACE_SECONDS = 3


@dataclass(frozen=True)
class Served:
    prefect: str | None
    """None when the environment names the server."""
    mlflow: str | None
    jobs: list[str]


def prefect_folder(home: Path) -> Path:
    return claim_folder(home.resolve() / "prefect")


def notice_file(home: Path) -> Path:
    """One for each machine: a loopback address means nothing to the others that share the home."""
    return home.resolve() / "prefect" / f"served-on-{socket.gethostname()}.json"


def served(home: Path) -> Served | None:
    """None unless `serve` is alive and ready."""
    text = notice_file(home).read_text() if is_held(notice_file(home)) else ""
    return Served(**json.loads(text)) if text.endswith("\n") else None


@contextmanager
def serving(home: Path) -> Iterator[Callable[[Served], object]]:
    """Takes the home for this process. Yields the function that says that it is ready."""
    with ExitStack() as stack:
        with locked(prefect_folder(home) / "serve.lock"):
            if is_held(notice_file(home)):
                raise InputError(f"{home} is already served. Stop that command, and give all jobs to one `serve`.")
            notice = stack.enter_context(held_file(notice_file(home)))
        yield lambda addresses: notice.write(json.dumps(asdict(addresses)) + "\n")


def end_with_serve() -> None:
    """In a run that `serve` started: stops the run when `serve` is killed. Its finished steps are kept."""

    def watch(notice: Path) -> None:
        with locked(notice, shared=True):
            # The first lets the run tell a Prefect server that is still up.
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(GRACE_SECONDS)
            os.kill(os.getpid(), signal.SIGKILL)

    if notice := os.environ.get(NOTICE_VARIABLE):
        threading.Thread(target=watch, args=[Path(notice)], daemon=True).start()
