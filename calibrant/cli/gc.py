"""`calibrant gc`."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from calibrant.cli.options import Home, Json

KeepDays = Annotated[
    float | None,
    typer.Option(min=0, metavar="DAYS", help="Keep the runs of this many days. With neither rule given: 30."),
]
KeepRuns = Annotated[
    int | None,
    typer.Option(min=0, metavar="N", help="Keep this many of the latest runs. With neither rule given: 10."),
]


def gc(
    keep_days: KeepDays = None,
    keep_runs: KeepRuns = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would go, and remove nothing.")] = False,
    models: Annotated[bool, typer.Option("--models", help="Remove old runs' unregistered models too.")] = False,
    home: Home = None,
    as_json: Json = False,
) -> None:
    """Remove the artifacts that no kept run, registered model or running flow needs."""
    from calibrant.config.loading import resolve_home
    from calibrant.config.operations import RetentionOptions
    from calibrant.tracking.retention import sweep_home

    sweep = sweep_home(
        resolve_home(home), RetentionOptions.of(keep_days, keep_runs), dry_run=dry_run, with_models=models
    )
    print(json.dumps({"status": "done"} | asdict(sweep)) if as_json else sweep.summary)
