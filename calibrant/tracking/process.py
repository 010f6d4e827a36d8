"""MLflow in a process of its own.

Its two seconds of imports then overlap the first steps, its 220 MB do not add to the engine's peak, and a caller's
own active run and tracking URI are left alone. A module that callers name must import MLflow inside its functions.
"""

import os
import re
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, Concatenate, cast

from calibrant.errors import InputError, TrackingError, redact
from calibrant.store.logs import open_log
from calibrant.store.objects import Store
from calibrant.tracking.location import mlflow_folder, tracking_uri

if TYPE_CHECKING:
    from mlflow import MlflowClient

type Request[**Given, Answer] = Callable[Concatenate[MlflowClient, Store, Given], Answer]

SECRET_VARIABLE = re.compile("(PASSWORD|TOKEN|SECRET|_KEY|CONNECTION_STRING)$")


class Tracker:
    """Runs functions `f(client, store, *, ...)` in order. They, their arguments and their results travel pickled."""

    def __init__(self, home: Path) -> None:
        self.uri, self._log = redact(tracking_uri(home)), mlflow_folder(home) / "client.log"
        # Nameless, since what MLflow prints may quote a credential. It goes to the log once those are out.
        self._output = TemporaryFile(dir=self._log.parent)  # noqa: SIM115
        self._pipe, far_end = Pipe()
        with far_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "calibrant.tracking.worker", str(home)],
                stdin=far_end.fileno(),
                stdout=self._output,
                stderr=self._output,
                # Ctrl-C reaches only the parent, which still has to record how its run ended.
                start_new_session=True,
            )
        self._queue, self._was_called = ThreadPoolExecutor(1), False

    def send[**Given, Answer](
        self, function: Request[Given, Answer], /, *none: Given.args, **arguments: Given.kwargs
    ) -> Future[Answer]:
        """Does not wait for the answer."""
        self._was_called = True
        return self._queue.submit(lambda: cast(Answer, self._exchange((function, arguments))))

    def call[**Given, Answer](
        self, function: Request[Given, Answer], /, *none: Given.args, **arguments: Given.kwargs
    ) -> Answer:
        return self.send(function, *none, **arguments).result()

    def close(self) -> None:
        if not self._was_called:
            self._process.terminate()
        self._queue.shutdown(cancel_futures=True)
        self._pipe.close()
        self._process.wait()
        # A full disk must not hide how the run ended.
        with self._output, suppress(OSError):
            self._output.seek(0)
            if printed := self._output.read().decode(errors="replace"):
                with open_log(self._log) as log:
                    log.write(_without_credentials(printed).encode())

    def _exchange(self, request: object) -> object:
        try:
            self._pipe.send(request)
            answer = self._pipe.recv()
        except EOFError, ConnectionError:
            answer = TrackingError(f"its client process ended with code {self._process.wait()}")
        if isinstance(answer, InputError):
            raise answer
        if isinstance(answer, TrackingError):
            raise TrackingError(
                f"MLflow at {self.uri} failed: {_without_credentials(str(answer))[:400].rstrip('.')}. "
                f"More is in {self._log}. Finished steps are kept: run the same command again once it works."
            )
        return answer


def _without_credentials(text: str) -> str:
    """Libraries also quote them outside a URI: a token in a refused header, a signed query after a bare path."""
    for name, value in os.environ.items():
        for secret in value.split() if SECRET_VARIABLE.search(name) else re.findall("://[^/:]*:(.+)@", value):
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
    return re.sub(r"\?[\w.-]+=[^\s'\"]*", "", redact(text))
