"""`calibrant trigger`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from calibrant.cli.options import Home, Json


def trigger(
    job: Annotated[str, typer.Argument(metavar="JOB", help="A served job's name or file.")],
    wait: Annotated[bool, typer.Option("--wait", help="Wait for the run, and exit with its code.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Run even if nothing has changed.")] = False,
    home: Home = None,
    as_json: Json = False,
) -> None:
    """Start a run of a served job now."""
    from calibrant.config.loading import is_job_file, load_job, resolve_home
    from calibrant.flows.serve.trigger import trigger_job

    if is_job_file(job):
        loaded = load_job(Path(job), {"home": home} if home else {})
        job, home = loaded.name, loaded.home
    ending = trigger_job(job, resolve_home(home), wait=wait, force=force)
    if as_json:
        text = {"error" if ending.exit_code else "message": ending.message}
        print(json.dumps({"status": ending.status, "flow_run_id": ending.flow_run_id} | text))
    else:
        print(ending.message, file=sys.stderr if ending.exit_code else sys.stdout)
    raise typer.Exit(ending.exit_code)
