"""Tells addresses from paths, so that `s3://bucket/m.onnx` never becomes a local folder named `s3:`."""

import os
import re
from typing import TypeGuard

from calibrant.errors import InputError, redact

# One slash is enough, as `Path` drops the second. fsspec chains schemes with `::`.
ADDRESS = re.compile(r"(?:\w+::)*[a-z][a-z0-9+.-]+:/", re.IGNORECASE)
BUCKETS = ("s3://", "gs://", "az://")


def is_in_bucket(place: object) -> TypeGuard[str]:
    return isinstance(place, str) and place.startswith(BUCKETS)


def is_address(place: str | os.PathLike[str]) -> bool:
    return ADDRESS.match(os.fspath(place)) is not None


def refuse_address(place: str | os.PathLike[str], role: str, allowed: tuple[str, ...] = ()) -> None:
    """`role` names the option or the setting, and `allowed` holds the starts of the addresses that it does take."""
    text = os.fspath(place)
    if is_address(text) and not text.startswith(allowed):
        shown = redact(re.sub(":/(?!/)", "://", text, count=1) if isinstance(place, os.PathLike) else text)
        raise InputError(f"{shown} is an address that {role} does not take. Use a path on this machine.")
