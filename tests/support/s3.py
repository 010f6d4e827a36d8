"""A real S3 server on the loopback interface, which can be made to fail."""

import logging
import threading
from contextlib import contextmanager

import s3fs
from moto.server import create_backend_app
from werkzeug.serving import make_server

KEY, SECRET = "made-up-key-id", "made-up-secret"


class Server:
    def __init__(self):
        self.app, self.port = create_backend_app("s3"), 0
        self.requests = []
        self.refuse = lambda method, path: None
        """Gives the HTTP status and S3's code of a request that is to fail."""
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.start()
        self.url = f"http://127.0.0.1:{self.port}"
        self.files = s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=self.url, use_listings_cache=False)

    def start(self):
        self.server = make_server("127.0.0.1", self.port, self._answer, threaded=True)
        self.port = self.server.port
        threading.Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.server.shutdown()
        self.server.server_close()

    def _answer(self, environ, start_response):
        request = environ["REQUEST_METHOD"], environ["PATH_INFO"]
        self.requests.append(request)
        if not (refusal := self.refuse(*request)):
            return self.app(environ, start_response)
        environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        start_response(f"{refusal[0]} Refused", [("Content-Type", "application/xml")])
        return [f"<Error><Code>{refusal[1]}</Code><Message>{KEY} signed with {SECRET}</Message></Error>".encode()]

    def put(self, key, files):
        self.files.pipe({f"{key}/{name}": content for name, content in files.items()})

    def contents(self, key):
        return {name.removeprefix(f"{key}/"): self.files.cat_file(name) for name in self.files.find(key)}

    def downloads(self):
        """The objects that were read since the last call."""
        requests, self.requests = self.requests, []
        return sorted({path.split("/", 2)[2] for method, path in requests if method == "GET" and "." in path})


@contextmanager
def s3_server(monkeypatch, folder):
    """Clients of this process and its children reach it, and look nowhere for other credentials."""
    settings = {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(folder / "absent"),
        "AWS_SHARED_CREDENTIALS_FILE": str(folder / "absent"),
        "AWS_MAX_ATTEMPTS": "1",
        "no_proxy": "127.0.0.1",
    }
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()
    server = Server()
    for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.setenv(name, server.url)
    try:
        yield server
    finally:
        server.stop()
