"""`calibrant run`."""

from typing import TYPE_CHECKING

from calibrant.cli import job_options as option
from calibrant.cli.options import Home, Json

if TYPE_CHECKING:
    from calibrant.config.job import Job


def run(
    source: option.Source,
    data: option.Data = None,
    evaluation: option.Eval = None,
    label: option.Label = None,
    metric: option.Metric = None,
    target: option.Targets = None,
    precision: option.Precision = None,
    max_size: option.MaxSize = None,
    out: option.Out = None,
    home: Home = None,
    assignments: option.Assignments = None,
    as_json: Json = False,
) -> None:
    """Quantize a model, put it through the gate, and log the run.

    Exit codes: 0 passed, 2 bad input, 3 the gate failed, 1 anything else.
    """
    named = {"data": data, "eval": evaluation, "label": label, "metric": metric, "target": target}
    job = option.job_from(source, assignments, **named, precision=precision, max_size=max_size, out=out, home=home)
    launch_and_print(job, as_json=as_json)


def launch_and_print(job: Job, *, as_json: bool) -> None:
    from calibrant.cli.summary import print_result
    from calibrant.cli.terminal import only_our_output, showing_progress
    from calibrant.errors import GateError
    from calibrant.flows.launch import launch

    try:
        with only_our_output(), showing_progress():
            result = launch(job, owns_process=True)
    except GateError as error:
        if error.result:
            print_result(error.result, job, to_stderr=as_json)
        raise
    print_result(result, job, to_stderr=as_json)
    if as_json:
        print(result.to_json())
