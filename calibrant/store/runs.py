"""Which steps and artifacts each run used: what `gc` keeps, and what `inspect` reads."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from datetime import datetime
from pathlib import Path
from typing import Self

from calibrant.paths import entries
from calibrant.records import Ref
from calibrant.results import Status, StepUse
from calibrant.store.documents import Document
from calibrant.store.objects import Store
from calibrant.store.steps import write_record


@dataclass(frozen=True)
class Artifacts:
    """What a run's steps made, each under its step's name. None if the step did not run; the last, if it ran twice."""

    load_model: Ref | None
    load_data: Ref | None
    load_eval: Ref | None
    split: Ref | None
    plan: Ref | None
    reference: Ref | None
    check_passes: Ref | None
    merge_statistics: Ref | None
    fit: Ref | None
    search: Ref | None
    emit: Ref | None
    coverage: Ref | None
    accuracy: Ref | None
    depth: Ref | None
    speed: Ref | None
    plan_memory_fp32: Ref | None
    plan_memory_int8: Ref | None
    verdict: Ref | None
    drift: Ref | None

    @classmethod
    def of(cls, steps: Iterable[StepUse]) -> Self:
        made = {use.name: use.artifact for use in steps}
        if "load-candidate" in made:  # It stands where the emitted model would.
            made["emit"] = made["load-candidate"]
        return cls(*(made.get(field.name.replace("_", "-")) for field in fields(cls)))

    @property
    def inputs(self) -> dict[str, Ref | None]:
        """By the settings that name them."""
        return {"model": self.load_model, "data": self.load_data, "eval": self.load_eval}


class RunRecord(Document):
    """One model's way to one target. It has the id of its MLflow run."""

    id: str
    job: str
    model: str
    target: str
    created: datetime
    status: Status
    steps: tuple[StepUse, ...]

    @property
    def artifacts(self) -> Artifacts:
        return Artifacts.of(self.steps)


def runs_folder(store: Store) -> Path:
    return store.root / "runs"


def save_run(store: Store, record: RunRecord) -> None:
    runs_folder(store).mkdir(exist_ok=True)
    write_record(store, runs_folder(store) / f"{record.id}.json", record)


def all_runs(store: Store) -> list[RunRecord]:
    """Oldest first."""
    records = (RunRecord.model_validate_json(path.read_bytes()) for path in entries(runs_folder(store), ".json"))
    return sorted((_placed_in(store, record) for record in records), key=lambda record: record.created)


def _placed_in(store: Store, record: RunRecord) -> RunRecord:
    """The home may have moved since the record was written."""
    steps = tuple(use.model_copy(update={"path": store.path(use.artifact)}) for use in record.steps)
    return record.model_copy(update={"steps": steps})
