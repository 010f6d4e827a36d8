"""Failures that users are told about in one message."""

import errno
import re


class CalibrantError(Exception):
    """A failure whose message names the cause and, where there is one, the fix."""

    exit_code = 1


class InputError(CalibrantError):
    """The model, the data or the settings cannot be used."""

    exit_code = 2


class GateError(CalibrantError):
    """The INT8 model was made, and did not pass the gate."""

    exit_code = 3


def redact(text: str) -> str:
    """Removes what may be a credential from each URI in the text: its user part and its query."""
    text = re.sub(r"(?<=://)[^\s/]*@", "", text)
    return re.sub(r"(://[^\s?]{1,2000})\?[^\s'\"]*=[^\s'\"]*", r"\1", text)


def explain(error: BaseException) -> str:
    """The one message that a user sees for a failure."""
    if isinstance(error, CalibrantError):
        return redact(str(error))
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "The disk is full. Free some space (`calibrant gc` helps) and run again: finished steps are kept."
    return redact(f"{type(error).__name__}: {error}".removesuffix(": "))


def exit_code_of(error: BaseException) -> int:
    return error.exit_code if isinstance(error, CalibrantError) else 1
