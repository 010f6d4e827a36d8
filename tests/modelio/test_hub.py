"""The real client against a hub on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import onnx
import pytest
from huggingface_hub import constants
from support.graphs import load, model_of

from calibrant.errors import CalibrantError, InputError
from calibrant.modelio.hub import HubFile
from calibrant.modelio.load import load_model
from calibrant.modelio.locate import find_model, locate_model, sibling

COMMIT = "c0ffee" + "0" * 34
URI = "hf://owner/repo/onnx/model.onnx"


def layer():
    return model_of("g (float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=(64, 64))


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """The folder that is served as every revision of every repository."""
    folder = tmp_path / "repository"
    (folder / "onnx").mkdir(parents=True)
    onnx.save(layer(), folder / "onnx/model.onnx", save_as_external_data=True, location="model.onnx_data")
    (folder / "tokenizer.json").write_text("{}")

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = folder / self.path.split("/", 5)[5]
            content = file.read_bytes() if file.is_file() else b""
            self.send_response(200 if content else 404)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            if not content:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.describe() if self.path.startswith("/api/") else self.do_HEAD())

        def describe(self):
            names = (file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())
            tree = [{"type": "file", "path": name, "oid": COMMIT, "size": 1} for name in names]
            self.send_response(200)
            self.end_headers()
            return json.dumps(tree if "/tree/" in self.path else {"id": "owner/repo", "sha": COMMIT}).encode()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield folder
        server.shutdown()


def test_a_model_comes_with_its_external_weights(store, repository):
    assert load_model(store, locate_model(URI)) == load(store, layer())


def test_a_timeout_that_means_never_does_not_overflow(repository, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**12)
    assert locate_model(URI).read_bytes() == (repository / "onnx/model.onnx").read_bytes()


def test_of_a_repository_only_what_is_needed_is_downloaded(store, repository, monkeypatch):
    for name in ("onnx/model_fp16.onnx", "model.safetensors"):
        (repository / name).write_text("large")
    found = find_model("hf://owner/repo")
    assert sorted(file.name for file in found.path.rglob("*.*")) == ["model.onnx", "model.onnx_data", "tokenizer.json"]
    assert found.notes == ("Passed over, and not in the result: onnx/model_fp16.onnx, model.safetensors.",)
    assert load_model(store, found.path)
    assert find_model("hf://owner/repo@main/onnx").path == found.path / "onnx"
    assert sibling("hf://owner/repo", "tokenizer.json") == sibling("hf://owner/repo/onnx", "tokenizer.json") is not None
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_model("hf://owner/repo") == found
    with pytest.raises(CalibrantError, match="not in the cache"):
        find_model("hf://owner/other")


def test_a_repository_without_onnx_gets_the_command_that_exports_it(repository):
    (repository / "onnx/model.onnx").unlink()
    with pytest.raises(InputError, match="`optimum-cli export onnx --model owner/repo repo-onnx`"):
        locate_model("hf://owner/repo")


@pytest.mark.parametrize("shared", [["model.onnx_data"], ["model.onnx"], ["model.onnx", "model.onnx_data"]])
def test_files_that_came_through_xet_lie_in_a_folder_of_all_repositories(store, repository, tmp_path, shared):
    model = locate_model(URI)
    for name in shared:
        blob = model.with_name(name).resolve()
        place = tmp_path / "cache/blobs" / blob.name[:2] / blob.name
        place.parent.mkdir(parents=True, exist_ok=True)
        blob.rename(place)
        blob.symlink_to(f"../../blobs/{blob.name[:2]}/{blob.name}")
    assert load_model(store, locate_model(URI)) == load(store, layer())

    weights = model.with_name("model.onnx_data").resolve()
    weights.symlink_to(weights.rename(tmp_path / "cache/token"))
    with pytest.raises(InputError, match="outside the model's folder"):
        load_model(store, model)


def test_a_missing_model_or_weight_file_is_named(repository):
    with pytest.raises(InputError, match=r"has no file 'absent.onnx'"):
        locate_model("hf://owner/repo/absent.onnx")
    (repository / "onnx/model.onnx_data").unlink()
    with pytest.raises(InputError, match=r"has no file 'onnx/model.onnx_data'"):
        locate_model(URI)


def test_cached_files_serve_offline(repository, monkeypatch):
    def files():
        return locate_model(URI), sibling(URI, "tokenizer.json"), sibling(URI, "absent.json")

    online = files()
    assert (online[1].read_text(), online[2]) == ("{}", None)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert files() == online
    with pytest.raises(CalibrantError, match="not in the cache"):
        locate_model("hf://owner/repo/other.onnx")


@pytest.mark.parametrize("uri", ["hf://owner/repo@v1/a/m.onnx", "hf://owner/repo/a/m.onnx@v1"])
def test_a_revision_follows_the_repository_or_the_path(uri):
    file = HubFile.parse(uri)
    assert (file.repo, file.revision, str(file.path)) == ("owner/repo", "v1", "a/m.onnx")


@pytest.mark.parametrize("uri", ["hf://owner", "hf://owner/repo/../m.onnx", "hf://owner/repo@a/m.onnx@b"])
def test_a_malformed_address_is_refused(uri):
    with pytest.raises(InputError, match=r"is written hf://owner/repo/path.onnx"):
        HubFile.parse(uri)
