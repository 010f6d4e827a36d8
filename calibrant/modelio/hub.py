"""Files of a Hugging Face repository: `hf://owner/repo[/path]`, with `@revision` after the repository or path."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from calibrant.errors import CalibrantError, InputError

SCHEME = "hf://"
ADDRESS = re.compile(r"hf://(?P<repo>[\w.-]+/[\w.-]+)(?:@(?P<early>[^/]+))?(?:/(?P<path>[^@]*))?(?:@(?P<late>.+))?")
# People set a huge timeout to mean "never". The hub's client overflows on one of 25 days or more.
LONGEST_WAIT_SECONDS = 86_400


class UndeliveredError(CalibrantError):
    """The hub gave no answer about a file, so it may or may not exist."""


class _NoSuchFileError(InputError):
    pass


@dataclass(frozen=True)
class HubFile:
    repo: str
    revision: str | None
    path: PurePosixPath

    @classmethod
    def parse(cls, uri: str) -> HubFile:
        match = ADDRESS.fullmatch(uri)
        path = PurePosixPath((match and match["path"]) or "")
        if match is None or (match["early"] and match["late"]) or path.is_absolute() or ".." in path.parts:
            raise InputError(
                "A model on the hub is written hf://owner/repo/path.onnx, or hf://owner/repo for all its files. "
                "A revision goes after the repository: hf://owner/repo@revision."
            )
        revision = match["early"] or match["late"]
        return cls(match["repo"], revision and unquote(revision), path)

    @property
    def is_folder(self) -> bool:
        return not self.path.suffix[1:].isalpha()

    def nearest(self, filename: str) -> Path | None:
        """The file of that name in this folder (or this file's) or above. Offline, only cached files exist."""
        from huggingface_hub import is_offline_mode

        failure = None
        for folder in (self.path / filename if self.is_folder else self.path).parents:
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
        from huggingface_hub import hf_hub_download

        with suppress(_NoSuchFileError), self._asking():
            return Path(hf_hub_download(self.repo, str(self.path), revision=self.revision))
        return None

    def snapshot(self) -> tuple[Path, list[str]]:
        """The cache's folder for the revision's commit, and the files that the hub has below this path."""
        from huggingface_hub import get_cached_repo_tree, snapshot_download
        from huggingface_hub.utils.tqdm import disable_progress_bars

        with self._asking(), disable_progress_bars():
            # This keeps the list of files too, for use offline.
            folder = Path(snapshot_download(self.repo, revision=self.revision, allow_patterns="config.json"))
            paths = [PurePosixPath(file.path) for file in get_cached_repo_tree(self.repo, revision=folder.name)]
        return folder, [str(path.relative_to(self.path)) for path in paths if self.path in path.parents]

    @contextmanager
    def _asking(self) -> Iterator[None]:
        from huggingface_hub import constants, errors

        constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, LONGEST_WAIT_SECONDS)
        try:
            yield
        except errors.RemoteEntryNotFoundError as error:
            raise _NoSuchFileError(self._absence) from error
        except errors.RevisionNotFoundError as error:
            raise InputError(f"{SCHEME}{self.repo} has no revision {self.revision!r}. Check its spelling.") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise InputError(
                f"{SCHEME}{self.repo} does not exist or is closed to you. Check its spelling, or set HF_TOKEN."
            ) from error
        except (errors.LocalEntryNotFoundError, errors.CachedRepoTreeNotFoundError, errors.HfHubHTTPError) as error:
            # A mirror answers 404 without the header by which the library knows a missing file.
            if isinstance(cause := error.__cause__, errors.HfHubHTTPError) and cause.response.status_code == 404:
                raise _NoSuchFileError(self._absence) from error
            # The library's message may quote a signed address.
            raise UndeliveredError(
                f"The hub did not deliver {SCHEME}{self.repo / self.path}, and it is not in the cache. "
                "Check the address, the network and HF_TOKEN, or pass a local file."
            ) from error

    @property
    def _absence(self) -> str:
        return f"The hub has no {SCHEME}{self.repo / self.path}. Check its spelling."
