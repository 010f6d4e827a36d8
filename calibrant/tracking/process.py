"""MLflow in a process of its own.

Its two seconds of imports then overlap the first steps, its 220 MB do not add to the engine's peak, and a caller's
own active run and tracking URI are left alone.
"""

import json
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, cast

from pydantic_core import to_json

from calibrant.errors import InputError, TrackingError, redact
from calibrant.tracking.location import mlflow_folder, tracking_uri


class Tracker:
    """Runs functions `f(client, store, *, ...)` of this package, in order, with JSON arguments and results."""

    def __init__(self, home: Path) -> None:
        self.uri = redact(tracking_uri(home))
        mlflow_folder(home)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "calibrant.tracking.worker", str(home)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            # Ctrl-C reaches only the parent, which still has to record how its run ended.
            start_new_session=True,
        )
        self._requests, self._answers = cast(IO[bytes], self._process.stdin), cast(IO[bytes], self._process.stdout)
        self._queue = ThreadPoolExecutor(1)
        self._was_called = False

    def send(self, function: str, /, **arguments: object) -> Future[Any]:
        """Starts `module:function`, and does not wait for it."""
        self._was_called = True
        return self._queue.submit(self._exchange, function, arguments)

    def call(self, function: str, /, **arguments: object) -> Any:
        return self.send(function, **arguments).result()

    def close(self) -> None:
        if not self._was_called:
            self._process.terminate()
        self._queue.shutdown(cancel_futures=True)
        with suppress(BrokenPipeError):
            self._requests.close()
        self._process.wait()
        self._answers.close()

    def _exchange(self, function: str, arguments: dict[str, object]) -> Any:
        with suppress(BrokenPipeError):
            self._requests.write(to_json([function, arguments]) + b"\n")
            self._requests.flush()
        line = self._answers.readline()
        answer = json.loads(line) if line else {"error": f"its client process ended with code {self._process.wait()}"}
        if "error" not in answer:
            return answer["result"]
        if answer.get("exit_code") == InputError.exit_code:
            raise InputError(answer["error"])
        raise TrackingError(
            f"MLflow at {self.uri} failed: {answer['error'][:400].rstrip('.')}. "
            "Finished steps are kept: run the same command again once it works."
        )
