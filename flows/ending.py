"""A flow's last state. It is given in place of an exception, whose traceback would bury the reason."""

import logging
from typing import Any

from prefect import State
from prefect.exceptions import FailedRun
from prefect.states import Completed, Failed

from calibrant.errors import exit_code_of, explain
from calibrant.results import Result
from calibrant.tasks.states import FAILURES
from calibrant.tasks.summary import headline


def completed(result: Result) -> State[Any]:
    return Completed(message=" ".join(map(headline, result.outcomes)))


def failed(error: Exception) -> State[Any]:
    return Failed(name=FAILURES.get(exit_code_of(error), "Failed"), message=explain(error))


def is_news(record: logging.LogRecord) -> bool:
    """Prefect's engine raises a failed state again, and logs that as a fault of its own."""
    return not (record.exc_info and isinstance(record.exc_info[1], FailedRun))
