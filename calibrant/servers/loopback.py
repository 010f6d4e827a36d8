"""The server's side of `children.server_child`: answer this machine's clients, and end with the parent."""

import base64
import os
import secrets
import signal
import socket
import sys
import threading
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Receive, Scope, Send

LOCAL_NAMES = (b"127.0.0.1", b"localhost")
GRACE_SECONDS = 15
LOGIN_ADVICE = (
    "Log in with the user:password in the home's prefect/secret. "
    "MLflow's client reads them from MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD."
)


def end_with_parent() -> None:
    """Stops this process when the parent's pipe closes, which it does even after `kill -9`."""

    def watch() -> None:
        os.read(sys.stdin.fileno(), 1)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(GRACE_SECONDS)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def is_local(headers: dict[bytes, bytes]) -> bool:
    """False for what a page of another site makes a browser send, even if that site's name points at loopback."""
    host = headers.get(b"host", b"")
    own_origin = b"http://" + host
    is_link = headers.get(b"sec-fetch-dest") == b"document"
    return (
        host.partition(b":")[0] in LOCAL_NAMES
        and headers.get(b"origin", own_origin) == own_origin
        and (is_link or headers.get(b"sec-fetch-site", b"none") in (b"none", b"same-origin"))
    )


def has_login(headers: dict[bytes, bytes], login: str) -> bool:
    return secrets.compare_digest(headers.get(b"authorization", b""), b"Basic " + base64.b64encode(login.encode()))


def answer_requests(app: ASGIApp, login: str | None = None) -> None:
    """Serves the app, until told to stop, on the socket that the first argument names.

    `login` is the `user:password` to ask for, if the app does not ask by itself.
    """
    import uvicorn
    from starlette.responses import PlainTextResponse
    from starlette.websockets import WebSocketClose

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        answer = app
        if scope["type"] != "lifespan":
            headers = dict(scope["headers"])
            if not is_local(headers):
                answer = PlainTextResponse("This server does not answer other sites' pages.", 403)
            elif login and scope["path"] != "/health" and not has_login(headers, login):
                answer = PlainTextResponse(LOGIN_ADVICE, 401, {"WWW-Authenticate": 'Basic realm="Calibrant"'})
            if answer is not app and scope["type"] == "websocket":
                answer = WebSocketClose()
        await answer(scope, receive, send)

    config = uvicorn.Config(guarded, log_level="warning", lifespan="on", timeout_graceful_shutdown=3)
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
