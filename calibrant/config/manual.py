"""Writes docs/configuration.md from the schema: `make docs`."""

import json
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from calibrant.config.job import Job
from calibrant.config.schema import all_fields, section_of

INTRODUCTION = """\
# Configuration

<!-- Generated from calibrant/config/ by `make docs`. -->

A job's settings come from four layers, and a later one wins: the defaults below, the job file, `--set KEY=VALUE`,
and the named options such as `--data`. `calibrant plan` prints the result.

```yaml
model: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
data: samples/*.txt
out: minilm-int8.onnx
gate:
  min_sqnr_db: 24
layers.exclude: ["*pooler*"]
```

- Keys are nested or dotted. An unknown key is an error that names the nearest one.
- Paths in a job file are relative to that file. Paths in options are relative to the current folder.
- A list replaces the one below it, and a single value is a list of one. On the command line: `--set 'target=[a, b]'`.
- `label` is short for `reading.label`, and `metric` for `gate.metric.name`.
- A job file is at most 1 MiB and 16 levels deep, and has no YAML aliases.
"""
BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}


def manual() -> str:
    sections = {"": Job} | {key: inner for key, field in all_fields().items() if (inner := section_of(field))}
    lines = [INTRODUCTION]
    for key, section in sections.items():
        lines += [f"## `{key}`" if key else "## The job", "", *([section.__doc__, ""] if section.__doc__ else [])]
        lines += ["| Setting | Default | Meaning |", "|---|---|---|"]
        lines += [_row(name, field) for name, field in section.model_fields.items() if not section_of(field)]
        lines.append("")
    return "\n".join(lines)


def _row(name: str, field: FieldInfo) -> str:
    default = None if field.is_required() else to_jsonable_python(field.get_default(call_default_factory=True))
    shown = "" if default is None else f"`{default if isinstance(default, str) else json.dumps(default)}`"
    sentences = [" ".join((field.description or "").split())]
    if choices := ", ".join(f"`{choice}`" for choice in _choices(field.annotation)):
        sentences.append(f"One of {choices}.")
    limits = [
        f"{word} {getattr(rule, key)}" for rule in field.metadata for key, word in BOUNDS.items() if hasattr(rule, key)
    ]
    if limits:
        sentences.append(f"{' and '.join(limits).capitalize()}.")
    meaning = " ".join(sentences).replace("|", "\\|")
    return f"| `{name}` | {shown} | {meaning} |"


def _choices(annotation: Any) -> Iterator[str]:
    for argument in get_args(annotation):
        if get_origin(annotation) is Literal and isinstance(argument, str):
            yield argument
        elif get_origin(annotation) is not dict:
            yield from _choices(argument)


if __name__ == "__main__":
    print(manual(), end="")
