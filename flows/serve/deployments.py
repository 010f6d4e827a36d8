"""A timetable as Prefect deployments. They are known by name, so applying one again replaces it."""

from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

from prefect import Flow
from prefect.client.schemas.schedules import CronSchedule, IntervalSchedule
from prefect.deployments.runner import RunnerDeployment
from prefect.types.entrypoint import EntrypointType
from pydantic import ValidationError

from calibrant.config.operations import ScheduleOptions
from calibrant.errors import InputError
from calibrant.flows.scheduled import gc_flow, job_flow
from calibrant.flows.serve.timetable import GC_NAME, Timetable, deployment_name


def deployments_of(timetable: Timetable, work_pool: str | None = None) -> list[RunnerDeployment]:
    """Their parameters are paths, not settings: a run reads its job afresh, and Prefect holds none of its URIs."""
    home = str(timetable.home)
    deployments = [
        _deployment(job_flow, deployment_name(job.name), job.schedule, {"job_file": str(file), "home": home}, work_pool)
        for file, job in timetable.jobs.items()
    ]
    if collection := timetable.collection:
        parameters = {"home": home, **collection.retention.model_dump()}
        deployments.append(_deployment(gc_flow, GC_NAME, ScheduleOptions(cron=collection.cron), parameters, work_pool))
    return deployments


def _deployment(
    flow: Flow[..., Any], name: str, schedule: ScheduleOptions, parameters: dict[str, Any], work_pool: str | None
) -> RunnerDeployment:
    return RunnerDeployment.from_flow(
        flow,
        name,
        schedules=_schedules(name, schedule),
        parameters=parameters,
        paused=False,
        concurrency_limit=1,
        work_pool_name=work_pool,
        entrypoint_type=EntrypointType.MODULE_PATH,
    )


def _schedules(name: str, options: ScheduleOptions) -> list[Any]:
    if options.interval:
        # Counted from a fixed midnight, so that restarting `serve` does not put the next run off.
        anchor = datetime(2024, 1, 1, tzinfo=ZoneInfo(options.timezone))
        return [IntervalSchedule(interval=options.interval, anchor_date=anchor, timezone=options.timezone)]
    if options.cron is None:
        return []
    try:
        return [CronSchedule(cron=options.cron, timezone=options.timezone)]
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise InputError(f"The schedule of {name} cannot be used. {reason}. A cron line is like `0 3 * * 1`.") from None
