"""A flow's last state. It is given in place of an exception, whose traceback would bury the reason."""

import logging
from textwrap import shorten
from typing import Any

from prefect import Flow, State, get_client
from prefect.client.schemas.objects import FlowRun
from prefect.exceptions import FailedRun
from prefect.states import Completed, Failed

from calibrant.errors import exit_code_of, explain
from calibrant.results import Result
from calibrant.tasks.states import FAILURES, UNCHANGED
from calibrant.tasks.summary import headline

LONGEST_ENDING = 160


def completed(result: Result) -> State[Any]:
    return Completed(message=" ".join(map(headline, result.outcomes)))


def failed(error: Exception) -> State[Any]:
    return Failed(name=FAILURES.get(exit_code_of(error), "Failed"), message=explain(error))


def naming_its_ending[AnyFlow: Flow[..., Any]](flow: AnyFlow) -> AnyFlow:
    """A run's name is all that Prefect's list of runs, and the top of its page, can say of it."""
    flow.on_completion(_name_ending)
    flow.on_failure(_name_ending)
    return flow


def _name_ending(flow: Flow[..., Any], flow_run: FlowRun, state: State[Any]) -> None:
    if state.message and state.name != UNCHANGED:
        ending = shorten(state.message, LONGEST_ENDING, placeholder=" ...")
        with get_client(sync_client=True) as client:
            client.set_flow_run_name(flow_run.id, f"{flow_run.name} · {ending}")


def is_news(record: logging.LogRecord) -> bool:
    """Prefect's engine raises a failed state again, and logs that as a fault of its own."""
    return not (record.exc_info and isinstance(record.exc_info[1], FailedRun))
