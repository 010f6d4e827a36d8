"""Files of a Hugging Face repository: `hf://owner/repo/path.onnx`, with `@revision` after the repository or path."""

import re
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from calibrant.errors import CalibrantError, InputError

SCHEME = "hf://"
ADDRESS = re.compile(r"hf://(?P<repo>[\w.-]+/[\w.-]+)(?:@(?P<early>[^/]+))?/(?P<path>[^@]+)(?:@(?P<late>.+))?")


class UndeliveredError(CalibrantError):
    """The hub gave no answer about a file, so it may or may not exist."""


@dataclass(frozen=True)
class HubFile:
    repo: str
    revision: str | None
    path: PurePosixPath

    @classmethod
    def parse(cls, uri: str) -> "HubFile":
        match = ADDRESS.fullmatch(uri)
        if match is None or (match["early"] and match["late"]) or {"", ".."} & set(match["path"].split("/")):
            raise InputError(
                "A model on the hub is written hf://owner/repo/path.onnx, or hf://owner/repo@revision/path.onnx."
            )
        revision = match["early"] or match["late"]
        return cls(match["repo"], revision and unquote(revision), PurePosixPath(match["path"]))

    def nearest(self, filename: str) -> Path | None:
        """The file of that name in this one's folder or above it. With HF_HUB_OFFLINE, only cached files exist."""
        from huggingface_hub import is_offline_mode

        failure = None
        for folder in self.path.parents:
            try:
                if found := replace(self, path=folder / filename).download():
                    return found
            except UndeliveredError as error:
                failure = error
        if failure and not is_offline_mode():
            raise failure
        return None

    def download(self) -> Path | None:
        """The file in the hub's own cache, or None if the repository has no such file."""
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.repo, str(self.path), revision=self.revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.RevisionNotFoundError as error:
            raise InputError(f"{SCHEME}{self.repo} has no revision {self.revision!r}. Check its spelling.") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise InputError(
                f"{SCHEME}{self.repo} does not exist or is closed to you. Check its spelling, or set HF_TOKEN."
            ) from error
        except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
            # A mirror answers 404 without the header by which the library knows a missing file.
            if isinstance(cause := error.__cause__, errors.HfHubHTTPError) and cause.response.status_code == 404:
                return None
            # The library's message may quote a signed address.
            raise UndeliveredError(
                f"The hub did not deliver {SCHEME}{self.repo}/{self.path}, and it is not in the cache. "
                "Check the address, the network and HF_TOKEN, or pass a local file."
            ) from error
