"""What `calibrant serve` was asked to schedule. Importing this does not import Prefect, so servers start first."""

import re
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from calibrant.config.job import Job
from calibrant.config.loading import load_job, resolve_home
from calibrant.config.operations import RetentionOptions, plain_name
from calibrant.errors import InputError

COMMAND_FLOW, JOB_FLOW, GC_FLOW, GC_NAME = "calibrant", "calibrant-job", "calibrant-gc", "gc"


@dataclass(frozen=True)
class Collection:
    cron: str
    retention: RetentionOptions


@dataclass(frozen=True)
class Timetable:
    home: Path
    jobs: dict[Path, Job]
    collection: Collection | None


def deployment_name(job_name: str) -> str:
    """Without the characters that Prefect refuses."""
    return re.sub(r"[/%&<>?#]", "-", job_name)


def run_name(deployment: str, due: datetime) -> str:
    return f"{deployment} {due.astimezone():%F %T}"


def load_timetable(files: list[Path], home: Path | None, collection: Collection | None) -> Timetable:
    jobs = {file.absolute(): load_scheduled_job(file, home) for file in files}
    homes = {job.home.resolve() for job in jobs.values()} or {resolve_home(home)}
    if len(homes) > 1:
        raise InputError("The jobs name different homes. Choose one with --home, or serve them apart.")
    owners: dict[str, Path] = {}
    for file, job in jobs.items():
        if job.name == GC_NAME:
            raise InputError(f"The name {GC_NAME!r} is taken by garbage collection. Set `name` in {file}.")
        owner = owners.setdefault(deployment_name(job.name), file)
        if owner != file:
            raise InputError(f"{owner} and {file} are both named {job.name!r}. Set `name` in one of them.")
    return Timetable(homes.pop(), jobs, collection)


def load_scheduled_job(file: Path, home: Path | None) -> Job:
    """A scheduled job always registers its models."""
    overrides: dict[str, object] = {"home": home} if home else {}
    job = load_job(file, overrides)
    default_name = plain_name(job.name[:190]) + "-int8"
    return job if job.registry.name else load_job(file, overrides | {"registry.name": default_name})
