"""The settings as dotted keys: for `--set`, for suggestions and for the manual."""

import difflib
from collections.abc import Iterator
from functools import cache
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from calibrant.config.job import Job


def kinds_of(annotation: Any) -> list[Any]:
    """The types that a field takes, less their parameters."""
    origin = get_origin(annotation)
    if origin in (Union, UnionType):
        return [kind for option in get_args(annotation) for kind in kinds_of(option)]
    return kinds_of(get_args(annotation)[0]) if origin is Annotated else [origin or annotation]


def section_of(field: FieldInfo) -> type[BaseModel] | None:
    kinds = kinds_of(field.annotation)
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)), None)


@cache
def all_fields() -> dict[str, FieldInfo]:
    """Every section and setting, by its dotted key."""

    def walk(section: type[BaseModel], prefix: str) -> Iterator[tuple[str, FieldInfo]]:
        for name, field in section.model_fields.items():
            yield prefix + name, field
            if inner := section_of(field):
                yield from walk(inner, f"{prefix}{name}.")

    return dict(walk(Job, ""))


def nearest_key(key: str) -> str | None:
    """The key that was probably meant: a misspelt one, or the right name in the wrong section."""

    def likeness(known: str) -> tuple[float, float]:
        whole = difflib.SequenceMatcher(None, key[:100], known).ratio()
        last = difflib.SequenceMatcher(None, key[:100].rpartition(".")[2], known.rpartition(".")[2]).ratio()
        return max(whole, last), whole

    best = max(all_fields(), key=likeness)
    return best if likeness(best)[0] >= 0.6 else None
