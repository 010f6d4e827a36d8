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
