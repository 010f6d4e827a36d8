"""Failures that users are told about in one message."""


class CalibrantError(Exception):
    """A failure whose message names the cause and, where there is one, the fix."""

    exit_code = 1


class InputError(CalibrantError):
    """The model, the data or the settings cannot be used."""

    exit_code = 2
