"""`calibrant check`."""

from typing import Annotated

import typer

from calibrant.cli import job_options as option
from calibrant.cli.options import Home, Json
from calibrant.cli.run import launch_and_print


def check(
    source: option.Source,
    candidate: Annotated[str, typer.Argument(metavar="CANDIDATE", help="The model to judge, from any quantizer.")],
    data: Annotated[str | None, typer.Option("--data", metavar="DATA", help="Samples to judge it on.")] = None,
    evaluation: Annotated[str | None, typer.Option("--eval", metavar="EVAL", help="In place of --data.")] = None,
    label: option.Label = None,
    metric: option.Metric = None,
    target: option.Targets = None,
    precision: Annotated[
        str | None, typer.Option("--precision", metavar="NAME", help="With any but auto, speed is only reported.")
    ] = None,
    max_size: Annotated[
        str | None, typer.Option("--max-size", metavar="SIZE", help="Fail above 90MB, say, or 0.2 of the source.")
    ] = None,
    out: option.Out = None,
    home: Home = None,
    assignments: option.Assignments = None,
    as_json: Json = False,
) -> None:
    """Put an already quantized model through the gate, and log the run.

    Exit codes: 0 passed, 2 bad input, 3 the gate failed, 1 anything else.
    """
    named = {"data": data, "eval": evaluation, "label": label, "metric": metric, "target": target}
    named |= {"candidate": candidate, "precision": precision, "max_size": max_size, "out": out}
    job = option.job_from(source, assignments, **named, home=home)
    launch_and_print(job, as_json=as_json)
