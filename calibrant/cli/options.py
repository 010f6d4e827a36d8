"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Home = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR", help="Where the store and servers' state live. Default: CALIBRANT_HOME or ./artifacts."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on standard output, whatever happens.")]


def opened_home(option: Path | None) -> Path:
    """Any command makes a moved home's registered models load again."""
    from calibrant.config.loading import resolve_home
    from calibrant.tracking.relocation import follow_home

    home = resolve_home(option)
    follow_home(home)
    return home
