"""`calibrant export`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from calibrant.cli.options import Home, Json, opened_home
from calibrant.cli.printing import print_json
from calibrant.errors import printable


def export(
    ref: Annotated[str, typer.Argument(metavar="REF", help="A run, RUN:STEP, an artifact, or models:/name@alias.")],
    out: Annotated[
        str | None, typer.Option(metavar="PLACE", help="The file or folder to write. NAME.html gets the report.")
    ] = None,
    allow_failed: Annotated[
        bool, typer.Option("--allow-failed", help="Write an INT8 model that did not pass the gate.")
    ] = False,
    home: Home = None,
    as_json: Json = False,
) -> None:
    """Write a run's INT8 model, a step's graph or a report to a file.

    A model that did not pass the gate is refused with exit code 3.
    """
    from calibrant.config.addresses import BUCKETS, is_in_bucket, refuse_address
    from calibrant.inspection import exporting

    refuse_address(out or "", "--out", BUCKETS)
    place = out if not out or is_in_bucket(out) else Path(out).expanduser()
    done = exporting.export(ref, opened_home(home), place or None, allow_failed=allow_failed)
    if done.warning:
        print(f"Warning: {printable(done.warning)}", file=sys.stderr)
    if as_json:
        print_json(done, status="exported")
    else:
        print(*(f"Wrote {printable(str(file))}" for file in done.files), sep="\n")
