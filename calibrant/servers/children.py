"""Server processes that listen on loopback and never outlive the process that started them."""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

from calibrant.errors import CalibrantError, InputError
from calibrant.store.logs import open_log

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Child:
    process: subprocess.Popen[bytes]
    url: str
    log: Path

    def wait_until_ready(self) -> None:
        """Any answer will do: none comes before the server has started."""
        with closing(HTTPConnection(self.url.removeprefix("http://"))) as connection:
            try:
                connection.request("GET", "/health")
                connection.getresponse()
            except OSError:
                self.process.wait()
        self.check()

    def check(self) -> None:
        if self.process.poll() is not None:
            last_words = self.log.read_text(errors="replace").strip().rpartition("\n")[2][:300]
            raise CalibrantError(f"The server at {self.url} has stopped. Its log, {self.log}, ends: {last_words}")


def usual_port(port: int) -> int:
    """The port if it is free, and else 0, which stands for any."""
    try:
        socket.create_server((LOOPBACK, port)).close()
    except OSError:
        return 0
    return port


@contextmanager
def server_child(module: str, port: int, folder: Path, environment: Mapping[str, str], *flags: str) -> Iterator[Child]:
    """Runs `python -m module SOCKET FLAGS`. Returns at once: requests queue on the socket until the child is ready."""
    try:
        listener = socket.create_server((LOOPBACK, port))
    except OSError as error:
        raise InputError(f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Choose another.") from None
    log = folder / "server.log"
    with listener, open_log(log) as output:
        url = f"http://{LOOPBACK}:{listener.getsockname()[1]}"
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(listener.fileno()), *flags],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            pass_fds=[listener.fileno()],
            cwd=folder,
            env=environment,
            # Ctrl-C reaches only the parent, which still needs the server to record how its run ended.
            start_new_session=True,
        )
    try:
        yield Child(process, url, log)
    finally:
        process.communicate()
