"""Failures that users are told about in one message."""

import errno
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from calibrant.results import Result

DISK_FULL = (
    "The disk is full. Free some space and run again: finished steps are kept. "
    "`calibrant gc --keep-days 1 --models` removes what older runs left in the home, except registered models."
)
_STRING = r"""(?<!\w)(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
# What a user's code said, or a quotation, unless the word before it shows that it is no cell.
_QUOTED = re.compile(
    rf"(?P<name>(?:column|input|takes|--set) {_STRING})|{_STRING}|(?<=failed with )(?P<kind>\w+: )?.*", re.DOTALL
)


class CalibrantError(Exception):
    """A failure whose message names the cause and, where there is one, the fix."""

    exit_code = 1
    result: Result | None = None
    """What the run had done by then, if one had begun."""


class InputError(CalibrantError):
    """The model, the data or the settings cannot be used."""

    exit_code = 2


class DataError(InputError):
    """The data cannot be used. What the message quotes of it is for the user's terminal, and for no server."""


class GateError(CalibrantError):
    """The INT8 model was made, and did not pass the gate."""

    exit_code = 3


class TrackingError(CalibrantError):
    """MLflow did not take a request."""


def redact(text: str) -> str:
    """Removes what may be a credential from each URI in the text: its user part and its query."""
    text = re.sub(r"(?<=://)(?:[^\s/:]{0,200}:\S{0,2000}|[^\s/]*)@", "", text)
    return re.sub(r"(://[^\s?]{1,2000})\?[^\s'\"]*=[^\s'\"]*", r"\1", text)


def explain(error: BaseException, *, quoting_data: bool = False) -> str:
    """The one message that a user sees for a failure."""
    if isinstance(error, DataError) and not quoting_data:
        return printable(redact(_QUOTED.sub(lambda found: found["name"] or f"{found['kind'] or ''}...", str(error))))
    if isinstance(error, CalibrantError):
        return printable(redact(str(error)))
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return DISK_FULL
    return printable(redact(f"{type(error).__name__}: {error}".removesuffix(": ")))


@contextmanager
def hiding_credentials() -> Iterator[None]:
    """Prefect logs an exception with all its causes. One that quotes a credential or data becomes its message."""
    try:
        yield
    except Exception as error:
        text = "".join(traceback.format_exception(error))
        if redact(text) == text and not isinstance(error, DataError):
            raise
        plain = (type(error) if isinstance(error, CalibrantError) else CalibrantError)(explain(error))
        plain.result = error.result if isinstance(error, CalibrantError) else None
        raise plain from None


def exit_code_of(error: BaseException) -> int:
    return error.exit_code if isinstance(error, CalibrantError) else 1


def printable(text: str) -> str:
    """Names from users' files must not carry a terminal's control codes."""
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)
