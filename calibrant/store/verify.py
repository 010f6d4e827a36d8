"""Finds the artifacts that no longer match their names, or are gone."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from calibrant import progress
from calibrant.errors import InputError
from calibrant.paths import entries, exists
from calibrant.records import Ref
from calibrant.store.claims import ClaimingStore, ReadOnlyStore
from calibrant.store.objects import MARKER, REF_PATTERN, Store, file_digest, is_read_only
from calibrant.store.runs import RunRecord, runs_folder
from calibrant.store.steps import all_steps, read_step


@dataclass(frozen=True)
class Findings:
    checked: int
    checked_bytes: int
    damaged: list[Path]
    missing: list[Path]
    """Named by a step, a run or another artifact."""


def existing_store(home: Path) -> ClaimingStore:
    try:
        is_home = exists(home / "store" / MARKER)
    except PermissionError as error:
        raise InputError(f"{home} is private to another user, who can open it with chmod.") from error
    if not is_home:
        raise InputError(f"{home} is not a Calibrant home. Name one with --home or CALIBRANT_HOME.")
    return ReadOnlyStore(home) if is_read_only(home / "store") else ClaimingStore(home)


def stored_refs(store: Store) -> list[Ref]:
    """Only files with the names that the store gives."""
    paths = (*store.objects.glob("*"), *store.objects.glob("weights/*"))
    names = (path.relative_to(store.objects).as_posix() for path in paths if path.is_file())
    return sorted(Ref(name) for name in names if REF_PATTERN.fullmatch(name.encode(errors="replace")))


def read_run(path: Path) -> RunRecord | None:
    try:
        return RunRecord.model_validate_json(path.read_bytes())
    except ValidationError:
        return None


def verify_store(store: ClaimingStore) -> Findings:
    """Reads every byte and changes none. Runs go on meanwhile; `gc` waits."""
    with store.without_sweeps(), ThreadPoolExecutor(4) as pool:
        refs = stored_refs(store)
        matches = progress.track(pool.map(_matches_name, map(store.path, refs)), "verify", len(refs))
        sound = {ref for matched, ref in zip(matches, refs, strict=True) if matched}
        runs = {path: read_run(path) for path in entries(runs_folder(store), ".json")}
        named = {member for ref in sound for member in store.members(ref)}
        named |= {step.artifact for step in all_steps(store)}
        named |= {step.artifact for run in runs.values() if run for step in run.steps}
        return Findings(
            checked=len(refs),
            checked_bytes=sum(store.path(ref).stat().st_size for ref in refs),
            damaged=[store.path(ref) for ref in refs if ref not in sound]
            + [path for path, run in runs.items() if run is None]
            + [path for path in sorted(store.steps.glob("*.json")) if read_step(path) is None],
            missing=[store.path(ref) for ref in sorted(named) if not store.path(ref).is_file()],
        )


def _matches_name(path: Path) -> bool:
    try:
        return file_digest(path) == path.stem
    except OSError:
        return False
