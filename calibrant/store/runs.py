"""Which steps and artifacts each run used: what `gc` keeps, and what `inspect` reads."""

from datetime import datetime
from pathlib import Path
from typing import Literal

from calibrant.store.documents import Document, Record
from calibrant.store.steps import write_record
from calibrant.store.store import Ref, Store

Status = Literal["running", "passed", "failed", "error"]


class StepUse(Record):
    """One step of one run."""

    name: str
    key: str
    artifact: Ref
    path: Path
    """The artifact's file."""
    seconds: float
    reused: bool


class RunRecord(Document):
    """One model's way to one target. It has the id of its MLflow run."""

    id: str
    job: str
    model: str
    target: str
    created: datetime
    status: Status
    steps: tuple[StepUse, ...]

    def artifact(self, step: str) -> Ref | None:
        return next((use.artifact for use in self.steps if use.name == step), None)


def runs_folder(store: Store) -> Path:
    return store.root / "runs"


def save_run(store: Store, record: RunRecord) -> None:
    runs_folder(store).mkdir(exist_ok=True)
    write_record(store, runs_folder(store) / f"{record.id}.json", record)


def all_runs(store: Store) -> list[RunRecord]:
    """Oldest first."""
    records = (RunRecord.model_validate_json(path.read_bytes()) for path in runs_folder(store).glob("*.json"))
    return sorted(records, key=lambda record: record.created)
