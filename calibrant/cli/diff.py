"""`calibrant diff`."""

from typing import Annotated

import typer

from calibrant.cli.options import Home, Json, opened_home
from calibrant.cli.printing import print_json

Side = Annotated[str, typer.Argument(metavar="REF", help="A model, a run, RUN:STEP or a graph's artifact.")]


def diff(first: Side, second: Side, home: Home = None, as_json: Json = False) -> None:
    """Show how two graphs or two runs differ. Beside a graph, a run stands for its INT8 model."""
    from calibrant.cli.views import show
    from calibrant.inspection.describing import compare

    kind, facts = compare(first, second, opened_home(home))
    if as_json:
        print_json(facts, status="compared", kind=kind)
    else:
        show(facts)
