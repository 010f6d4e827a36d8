"""A limit on a model's size: bytes, as in `90MB`, or a share of the source, as in `0.2` or `20%`."""

import re
from typing import Annotated

from pydantic import BeforeValidator, ByteSize, Field, TypeAdapter, ValidationError


def _as_number(given: object) -> object:
    if isinstance(given, str):
        try:
            number = float(given.strip().removesuffix("%")) / (100 if "%" in given else 1)
        except ValueError:
            return _with_unit(given)
        if number > 1 and "%" in given:
            raise ValueError("a share of the source is at most 100%")
        given = number
    if isinstance(given, bool) or (isinstance(given, float) and given > 1 and not given.is_integer()):
        raise ValueError(f"{given} is neither a share up to 1 nor whole bytes. Add a unit, as in 90MB")
    return given


def _with_unit(text: str) -> int:
    try:
        size = TypeAdapter(ByteSize).validate_python(text) if re.fullmatch(r"[\d.]+ ?\w+", text) else 0
    except ValidationError:
        size = 0
    if size <= 1:
        raise ValueError(f"{text!r} is no size. Write bytes, as in 90MB or 1.5GiB, or a share, as in 0.2 or 20%")
    return int(size)


MaxSize = Annotated[float, Field(gt=0, le=1e15), BeforeValidator(_as_number)]
"""Up to 1 it is a share."""


def bytes_allowed(max_size: MaxSize, source_bytes: int) -> int:
    return int(max_size * source_bytes if max_size <= 1 else max_size)
