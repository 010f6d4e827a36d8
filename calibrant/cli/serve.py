"""`calibrant serve`."""

from pathlib import Path
from typing import Annotated

import typer

from calibrant.cli.gc import KeepDays, KeepRuns
from calibrant.cli.options import Home
from calibrant.errors import InputError


def serve(
    jobs: Annotated[list[Path] | None, typer.Argument(metavar="[JOB.yaml]...", show_default=False)] = None,
    home: Home = None,
    prefect_port: Annotated[
        int | None, typer.Option(min=0, max=65535, metavar="PORT", help="Default: 4200 if it is free, else any.")
    ] = None,
    mlflow_port: Annotated[
        int | None, typer.Option(min=0, max=65535, metavar="PORT", help="Default: 5000 if it is free, else any.")
    ] = None,
    gc_cron: Annotated[str | None, typer.Option(metavar="CRON", help="Run gc on this schedule, in UTC.")] = None,
    keep_days: KeepDays = None,
    keep_runs: KeepRuns = None,
    work_pool: Annotated[
        str | None, typer.Option(metavar="NAME", help="Deploy the jobs to this Prefect work pool, and exit.")
    ] = None,
) -> None:
    """Run a Prefect server, the MLflow UI and the jobs' schedules, until stopped."""
    from calibrant.config.operations import RetentionOptions
    from calibrant.flows.serve import start as serving
    from calibrant.flows.serve.timetable import Collection, load_timetable

    if gc_cron is None and (keep_days, keep_runs) != (None, None):
        raise InputError("--keep-days and --keep-runs are rules for gc. Say when it runs with --gc-cron.")
    collection = None if gc_cron is None else Collection(gc_cron, RetentionOptions.of(keep_days, keep_runs))
    timetable = load_timetable(jobs or [], home, collection)
    if work_pool is None:
        serving.serve(timetable, prefect_port, mlflow_port, tell=typer.echo)
    else:
        serving.deploy(timetable, work_pool, tell=typer.echo)
