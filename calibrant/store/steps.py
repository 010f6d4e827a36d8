"""Reuse by key: which artifact a step made from which inputs."""

import hashlib
import json
import time
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_jsonable_python

from calibrant.records import Ref
from calibrant.store.documents import Document
from calibrant.store.locks import locked
from calibrant.store.objects import Store, refs_in_json, sync

PACKAGE = Path(__file__).parent.parent
OUTSIDE_THE_ENGINE = {"cli", "flows", "inspection", "report", "servers", "tasks", "tracking"}
LIBRARIES = (
    *("numpy", "scipy", "pyarrow", "tokenizers", "pillow"),
    *("onnx", "onnx-ir", "onnxruntime", "openvino"),
)


class StepRecord(Document):
    """What one step made, and from what."""

    name: str
    key: str
    inputs: dict[str, Any]
    """The step's arguments: artifacts, settings and digests of the user's files."""
    artifact: Ref
    seconds: float
    created: datetime
    maker: str
    """The command or flow run that did the work. Any other one reuses it."""

    @property
    def parents(self) -> list[Ref]:
        return refs_in(self.inputs)


def refs_in(value: object) -> list[Ref]:
    """The artifacts that a JSON value names, in order and once each."""
    return list(dict.fromkeys(refs_in_json(json.dumps(value).encode())))


@cache
def engine_versions() -> dict[str, str]:
    """The libraries' versions, and a digest of the engine's source: an edit is a new version too."""
    source = hashlib.sha256()
    for path in sorted(PACKAGE.rglob("*")):
        name = path.relative_to(PACKAGE)
        if name.parts[0] not in OUTSIDE_THE_ENGINE and "__pycache__" not in name.parts and path.is_file():
            source.update(name.as_posix().encode() + hashlib.sha256(path.read_bytes()).digest())
    libraries = {name: found.version for name in LIBRARIES for found in list(distributions(name=name))[:1]}
    return {"calibrant": source.hexdigest(), **libraries}


def step_key(name: str, inputs: Mapping[str, object]) -> str:
    text = json.dumps([name, to_jsonable_python(inputs), engine_versions()], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def perform(
    store: Store,
    name: str,
    inputs: Mapping[str, object],
    make: Callable[[], Ref],
    maker: str,
    lasting: Callable[[Store, Ref], bool] = lambda store, ref: True,
) -> StepRecord:
    """Gives the known result of these inputs if it is intact, and else makes and records one.

    Whoever comes first makes it, while other runs wait and then adopt it. So one key has one result, even where
    timings enter. A result that is not `lasting` is returned, but neither recorded nor reused.
    """
    key = step_key(name, inputs)
    path = store.steps / f"{key}.json"
    with locked(path.with_suffix(".lock")):
        known = read_step(path)
        if known and store.is_intact(known.artifact) and lasting(store, known.artifact):
            path.touch()
            return known
        start = time.perf_counter()
        artifact = make()
        record = StepRecord(
            name=name,
            key=key,
            inputs=to_jsonable_python(inputs),
            artifact=artifact,
            seconds=time.perf_counter() - start,
            created=datetime.now(UTC),
            maker=maker,
        )
        if lasting(store, artifact):
            write_record(store, path, record)
        return record


def write_record(store: Store, path: Path, record: Document) -> None:
    """Replaces the file in one move, so a reader never sees half of it."""
    pending = store.scratch_path()
    try:
        pending.write_text(record.model_dump_json(indent=1), encoding="utf-8")
        sync(pending)
        pending.replace(path)
    finally:
        pending.unlink(missing_ok=True)


def read_step(path: Path) -> StepRecord | None:
    """A missing or damaged record only means that the step runs again."""
    try:
        return StepRecord.model_validate_json(path.read_bytes())
    except FileNotFoundError, ValidationError:
        return None


def all_steps(store: Store) -> Iterator[StepRecord]:
    return filter(None, map(read_step, sorted(store.steps.glob("*.json"))))


def lineage(store: Store, ref: Ref) -> list[StepRecord]:
    """The steps that led to an artifact, each after those that it depends on."""
    makers: dict[Ref, StepRecord] = {}
    records = sorted(all_steps(store), key=lambda record: record.created)
    for record in records:
        # A pass that found nothing to do returns its input, and did not make it.
        if record.artifact not in record.parents:
            makers.setdefault(record.artifact, record)
    for record in records:
        if store.path(record.artifact).is_file():
            for member in store.members(record.artifact) - set(record.parents):
                makers.setdefault(member, record)

    found: dict[str, StepRecord] = {}
    seen: set[Ref] = set()

    def visit(artifact: Ref) -> None:
        if artifact in makers and artifact not in seen:
            seen.add(artifact)
            for parent in makers[artifact].parents:
                visit(parent)
            found.setdefault(makers[artifact].key, makers[artifact])

    visit(ref)
    return list(found.values())
