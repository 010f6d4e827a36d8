"""What a REF on the command line names: a model file, a run, or an artifact."""

import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from calibrant.buckets.inputs import download_model
from calibrant.config.addresses import is_in_bucket
from calibrant.errors import InputError, redact
from calibrant.modelio.hub import SCHEME
from calibrant.modelio.locate import locate_model
from calibrant.records import Ref
from calibrant.report.account import damaged
from calibrant.store.claims import ClaimingStore
from calibrant.store.runs import RunRecord, all_runs
from calibrant.store.verify import existing_store, stored_refs
from calibrant.tracking.process import Tracker
from calibrant.tracking.registry import fetch_model, find_alias
from calibrant.tracking.relocation import writable_home

LATEST = "latest"
REGISTRY = "models:/"
DIGITS = re.compile(r"(?:weights/)?([0-9a-f]{4,64})(?:\.[a-z]+)?")


@dataclass(frozen=True)
class StoredRun:
    store: ClaimingStore
    record: RunRecord

    def graph(self) -> Artifact:
        if ref := self.record.artifacts.emit:
            return Artifact(self.store, ref, self.record).graph()
        raise InputError(f"The run {self.record.id} ended before it made an INT8 model.")


@dataclass(frozen=True)
class Artifact:
    store: ClaimingStore
    ref: Ref
    run: RunRecord | None = None
    """The run that it was named through."""

    @property
    def path(self) -> Path:
        return self.store.path(self.ref)

    @property
    def is_graph(self) -> bool:
        return self.ref.endswith(".onnx")

    def graph(self) -> Artifact:
        """Itself, if it is a sound graph."""
        if not self.is_graph:
            raise InputError(f"{self.ref} is not a graph. It can be read where it lies: {self.path}")
        if not self.store.is_intact(self.ref):
            raise damaged(self.ref)
        return self


def resolve(text: str, home: Path) -> Path | StoredRun | Artifact:
    if text.startswith(REGISTRY):
        with closing(Tracker(writable_home(home))) as tracker:
            return tracker.call(fetch_model, uri=text)
    if is_in_bucket(text):
        with (downloads := ClaimingStore(writable_home(home))).lease():
            return download_model(downloads, text).path
    path = Path(text).expanduser()
    if text.startswith(SCHEME):
        return locate_model(text)
    if path.is_file():
        return _in_its_store(path.resolve()) or locate_model(text)
    if not DIGITS.fullmatch(text) and ("/" in text or path.suffix == ".onnx"):
        return locate_model(text)
    store = existing_store(home)
    name, colon, step = text.rpartition(":")
    if colon and not _runs_named(store, text):
        return _step_of(_only(name, _runs_named(store, name)), step)
    found: list[StoredRun | Artifact] = [*_runs_named(store, text), *_artifacts_named(store, text)]
    return _only(text, found)


def registered_run(uri: str, home: Path) -> StoredRun:
    """The run that made the model behind `models:/name@alias`."""
    store = existing_store(home)
    name, _, alias = uri.removeprefix(REGISTRY).partition("@")
    if not alias:
        raise InputError(f"Name a registered model by its alias, such as {REGISTRY}{name.partition('/')[0]}@champion.")
    with closing(Tracker(writable_home(home))) as tracker:
        version = tracker.call(find_alias, name=name, alias=alias)
    runs = [run for run in all_runs(store) if version and run.id == version.run_id]
    if not runs:
        raise InputError(f"No run of this home made {uri}. Check the name, the alias and --home.")
    return StoredRun(store, runs[0])


def _in_its_store(path: Path) -> Artifact | None:
    """A path that `--json` printed finds its home by itself."""
    for objects in path.parents[:2]:
        if objects.parts[-2:] == ("store", "objects") and DIGITS.fullmatch(path.name):
            return Artifact(existing_store(objects.parent.parent), Ref(path.relative_to(objects).as_posix()))
    return None


def _runs_named(store: ClaimingStore, text: str) -> list[StoredRun]:
    runs = all_runs(store)
    newest = [run for run in runs if text in (LATEST, run.job)][-1:]
    found = newest or [run for run in runs if DIGITS.fullmatch(text) and run.id.startswith(text)]
    return [StoredRun(store, run) for run in found]


def _artifacts_named(store: ClaimingStore, text: str) -> list[Artifact]:
    if not (match := DIGITS.fullmatch(text)):
        return []
    return [Artifact(store, ref) for ref in stored_refs(store) if Path(ref).name.startswith(match[1])]


def _only[Found](text: str, found: Sequence[Found]) -> Found:
    if len(found) > 1:
        raise InputError(f"{text} is the start of {len(found)} runs' or artifacts' names. Give more of its digits.")
    if not found:
        raise InputError(
            f"There is no file, run or artifact named {redact(text)!r}. `calibrant inspect` lists the home's runs."
        )
    return found[0]


def _step_of(run: StoredRun, step: str) -> Artifact:
    names = {use.name: use.artifact for use in run.record.steps}
    if step in names:
        return Artifact(run.store, names[step], run.record)
    nearest = get_close_matches(step, names, n=1)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Its steps are: {', '.join(names) or 'none'}."
    raise InputError(f"The run {run.record.id} has no step {step!r}. {hint}")
