"""What Ultralytics' exporters (YOLOv5, YOLOv8 and later) write into a model's metadata."""

from ast import literal_eval
from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter

from calibrant.config.reading import Side
from calibrant.records import Record

MAX_CHARACTERS = 1 << 20


class Metadata(Record):
    task: str
    stride: int
    names: tuple[str, ...]
    size: tuple[int, int] | None
    end_to_end: bool

    @property
    def finds_boxes(self) -> bool:
        return self.task in ("detect", "segment", "pose", "obb")


def read_metadata(stated: Mapping[str, str]) -> Metadata | None:
    """None unless the entries are as Ultralytics writes them: other tools use the same keys in their own ways."""
    try:
        names = _value(stated["names"], dict[int, str | int] | list[str | int])
        return Metadata(
            # YOLOv5 names no task, and its classifiers want other pixels than its detectors.
            task=stated.get("task", ""),
            stride=_value(stated["stride"], Side),
            names=tuple(str(names[number]) for number in range(len(names))),
            size=_value(stated.get("imgsz", "None"), tuple[Side, Side] | None),
            end_to_end=_value(stated.get("end2end", "False"), bool),
        )
    except KeyError, ValueError, TypeError, SyntaxError, RecursionError, MemoryError:
        return None


def _value(text: str, kind: Any) -> Any:
    return TypeAdapter(kind).validate_python(literal_eval(text[:MAX_CHARACTERS]))
