"""Which steps and artifacts each run used: what `gc` keeps, and what `inspect` reads."""

from datetime import datetime
from pathlib import Path

from calibrant.records import Ref
from calibrant.results import Status, StepUse
from calibrant.store.documents import Document
from calibrant.store.objects import Store
from calibrant.store.steps import write_record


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
