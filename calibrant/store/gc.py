"""Garbage collection: removes what no kept run, registered model or running flow needs."""

import hashlib
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from calibrant.config.operations import RetentionOptions
from calibrant.errors import CalibrantError
from calibrant.paths import entries, is_file
from calibrant.records import Ref
from calibrant.store.claims import ClaimingStore
from calibrant.store.locks import is_held, locked
from calibrant.store.objects import Store
from calibrant.store.runs import RunRecord, runs_folder
from calibrant.store.steps import read_step
from calibrant.store.verify import read_run, stored_refs

DAY_SECONDS = 24 * 3600
# Every name that the store gives starts with a digest or a UUID, or is `tempfile`'s. Other files are someone else's.
OUR_NAME = re.compile(r"[0-9a-f]{32}|tmp\w{8}$")


@dataclass(frozen=True)
class Sweep:
    kept_runs: int
    removed_runs: int
    kept_artifacts: int
    removed_artifacts: int
    freed_bytes: int
    dry_run: bool

    @property
    def summary(self) -> str:
        return (
            f"{'Would remove' if self.dry_run else 'Removed'} {self.removed_runs} runs and {self.removed_artifacts} "
            f"artifacts ({self.freed_bytes / 1e6:.1f} MB), keeping {self.kept_runs} and {self.kept_artifacts}."
        )


def downloads_folder(store: Store) -> Path:
    """Copies of what jobs have read from the registry and from buckets."""
    return store.root / "downloads"


@contextmanager
def held_download(store: Store, name: str) -> Iterator[Path]:
    """The folder for one thing's copy, to oneself. It stays for as long as a run that begins now is kept."""
    folder = downloads_folder(store) / hashlib.sha256(name.encode()).hexdigest()
    with locked(ClaimingStore(store.home).sweep_lock, shared=True):
        folder.mkdir(parents=True, exist_ok=True)
        folder.touch()
    with locked(folder / "lock"):
        yield folder


def collect_garbage(
    store: ClaimingStore,
    options: RetentionOptions,
    registered_runs: Callable[[], Collection[str]],
    unneeded_copies: Callable[[Collection[str]], list[Path]] = lambda kept_runs: [],
    *,
    dry_run: bool = False,
) -> Sweep:
    # Asked before the registry is: a run that registers its model a moment later is still spared as a running one.
    busy_since = store.busy_since()
    recent_since = min(busy_since, store.now() - options.keep_days * DAY_SECONDS)
    registered = registered_runs()
    with locked(store.sweep_lock):
        runs = _runs(store)
        latest = set(list(runs)[::-1][: options.keep_runs])
        kept = {
            path: run
            for path, run in runs.items()
            if path in latest or run.id in registered or path.stat().st_mtime >= recent_since
        }
        # A killed run leaves no record, but its claims keep its finished steps for the next attempt.
        old_claims = set(_older(store.claims, recent_since))
        claimed = {path.name for path in store.claims.iterdir() if path not in old_claims}
        refs = stored_refs(store)
        roots = [step.artifact for run in kept.values() for step in run.steps]
        needed = _with_members(store, roots + [ref for ref in refs if Path(ref).name in claimed])
        unneeded = [store.path(ref) for ref in refs if ref not in needed]
        # Records go before what they name, and wholes before their parts, so a killed sweep leaves few loose ends.
        garbage = [
            *unneeded_copies({*registered, *(run.id for run in kept.values())}),
            *(path for path in runs if path not in kept),
            *_dead_steps(store, needed, busy_since),
            *sorted(unneeded, key=lambda path: (path.suffix != ".json", path.suffix != ".onnx")),
            *old_claims,
            *_older(downloads_folder(store), recent_since),
            *_older(store.scratch, busy_since),
            # A lease that is being made has another suffix, and is not held yet.
            *(path for path in _older(store.leases, busy_since) if path.suffix == ".lease" and not is_held(path)),
        ]
        freed = sum(map(_size, garbage))
        if not dry_run:
            for path in garbage:
                _remove(path)
    return Sweep(len(kept), len(runs) - len(kept), len(refs) - len(unneeded), len(unneeded), freed, dry_run)


def _runs(store: Store) -> dict[Path, RunRecord]:
    """Oldest first."""
    runs = {}
    for path in entries(runs_folder(store), ".json"):
        run = read_run(path)
        if run is None:
            raise CalibrantError(f"{path} is damaged, so what its run needs is unknown. Delete it and run gc again.")
        runs[path] = run
    return dict(sorted(runs.items(), key=lambda item: item[1].created))


def _with_members(store: Store, roots: Iterable[Ref]) -> set[Ref]:
    found: set[Ref] = set()
    waiting = list(roots)
    while waiting:
        ref = waiting.pop()
        if ref not in found and is_file(store.path(ref)):
            found.add(ref)
            waiting.extend(store.members(ref))
    return found


def _dead_steps(store: Store, needed: set[Ref], busy_since: float) -> Iterator[Path]:
    """Records whose artifact goes, and their locks."""
    for path in _older(store.steps, busy_since):
        step = read_step(path.with_suffix(".json"))
        if (step is None or step.artifact not in needed) and not is_held(path):
            yield path


def _older(folder: Path, moment: float) -> Iterator[Path]:
    for path in folder.glob("*"):
        with suppress(FileNotFoundError):
            if OUR_NAME.match(path.name) and path.lstat().st_mtime < moment:
                yield path


def _size(path: Path) -> int:
    with suppress(FileNotFoundError):
        return sum(map(_size, path.iterdir())) if _is_folder(path) else path.lstat().st_size
    return 0


def _remove(path: Path) -> None:
    if _is_folder(path):
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()
