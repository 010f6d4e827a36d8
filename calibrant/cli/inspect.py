"""`calibrant inspect`."""

from typing import Annotated

import typer

from calibrant.cli.options import Home, Json, opened_home
from calibrant.cli.printing import print_json


def inspect(
    ref: Annotated[
        str | None,
        typer.Argument(
            metavar="[REF]", help="A model, a run (`latest`, a job's name, an id), RUN:STEP or an artifact."
        ),
    ] = None,
    home: Home = None,
    as_json: Json = False,
) -> None:
    """Show a model's inputs and operators, a run's layers and scales, or an artifact's lineage.

    Without REF, list the home's runs.
    """
    from calibrant.cli.views import show
    from calibrant.inspection.describing import describe

    kind, facts = describe(ref, opened_home(home))
    if as_json:
        print_json(facts, status="inspected", kind=kind)
    else:
        show(facts)
