"""One job from three layers: the defaults, a job file, and options."""

import glob
import os
import re
from collections.abc import Iterator, Mapping
from datetime import timedelta
from itertools import accumulate
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from calibrant.config.addresses import BUCKETS, is_address, refuse_address
from calibrant.config.job import IN_MEMORY, Job, model_title
from calibrant.config.job_file import WORDS, parse_yaml, read_job_file
from calibrant.config.schema import all_fields, kinds_of, nearest_key, section_of
from calibrant.errors import InputError, redact

# Settings of type `Path` are places too. These may be a URI, a glob or `module:function` instead.
PLACES = {"model", "candidate", "data", "eval", "reading.tokenizer", "reading.image.preprocessor"}
SAMPLES = ("data", "eval")
MODULE_FUNCTION = re.compile(r"[\w.]+(?<!\.py):[\w.]+")
SHORT_KEYS = {"label": "reading.label", "metric": "gate.metric"}
MISSING = {"model": "No model is named. Set `model` in the job file.", "data": "No samples are named. Give --data."}

Key = tuple[str, ...]


def is_job_file(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).lower().endswith((".yaml", ".yml"))


def resolve_home(option: Path | None = None) -> Path:
    home = option or os.environ.get("CALIBRANT_HOME") or "artifacts"
    refuse_address(home, "`home`")
    return Path(os.path.expanduser(home)).resolve()  # noqa: PTH111


def load_job(file: Path | None = None, *overrides: Mapping[str, Any]) -> Job:
    """Keys are nested or dotted. Paths are relative to the file that has them, else to the current folder."""
    settings: dict[Key, Any] = {("home",): resolve_home()}
    if file:
        settings[("name",)] = file.stem
        settings |= _settings_in(read_job_file(file), file.absolute().parent)
    given: dict[Key, Any] = {}
    for layer in overrides:
        given |= _settings_in(layer, Path.cwd())
    if given.get(("candidate",)):
        # A candidate must not take the place of the job's own result, and is judged on the rows that came with it.
        for key in (("out",), ("registry", "name"), *[("eval",)] * (("data",) in given)):
            settings.pop(key, None)
        if ("eval",) in given:
            given.setdefault(("data",), given["eval",])
    settings |= given

    tree: dict[str, Any] = {}
    for (*sections, name), value in settings.items():
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[name] = value
    models = tree.get("model")
    tree.setdefault("name", model_title(str(models[0] if models and isinstance(models, list) else "")))
    try:
        return Job.model_validate(tree)
    except ValidationError as error:
        raise InputError(_describe(error.errors()[0])) from error


def parse_assignment(text: str) -> tuple[str, Any]:
    """`KEY=VALUE`, where a list is written `[a, b]` and no value is `null`."""
    key, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"--set takes KEY=VALUE, as in --set fit.ranges=minmax, but got `{text}`.")
    is_yaml = value in WORDS or (value[:1], value[-1:]) in (("[", "]"), ("{", "}"))
    return key.strip(), parse_yaml(value, f"--set {key}") if is_yaml else value


def _settings_in(layer: Mapping[str, Any], folder: Path, prefix: str = "") -> dict[Key, Any]:
    return {key: value for name in layer for key, value in _setting(f"{prefix}{name}", layer[name], folder)}


def _setting(key: str, value: Any, folder: Path) -> Iterator[tuple[Key, Any]]:
    fields = all_fields()
    head, dot, rest = key.partition(".")
    key = SHORT_KEYS.get(head, head) + dot + rest
    if key not in fields:
        # The keys of a table are the user's names, which may have dots of their own.
        for table, field in fields.items():
            if dict in kinds_of(field.annotation) and key.startswith(f"{table}."):
                yield (*table.split("."), key.removeprefix(f"{table}.")), value
                return
        nearest = nearest_key(key)
        hint = f"Did you mean `{nearest}`?" if nearest else "`calibrant plan` shows all settings."
        raise InputError(f"Unknown setting `{key}`. {hint}")

    kinds = kinds_of(fields[key].annotation)
    if section_of(fields[key]) or dict in kinds:
        if isinstance(value, str) and f"{key}.name" in fields:
            value = {"name": value}
        if isinstance(value, BaseModel):
            value = value.model_dump(exclude_unset=True)
        if not isinstance(value, Mapping | None):
            raise InputError(f"`{key}` is a group of settings. Set one of them, as `{key}.NAME`.")
        yield from _settings_in(value or {}, folder, f"{key}.").items()
        return
    if tuple in kinds and {str, int, float}.isdisjoint(kinds) and isinstance(value, str | os.PathLike):
        value = [value]
    if timedelta in kinds and isinstance(value, str) and re.fullmatch(r"\d+(\.\d*)?", value):
        value = float(value)
    if key in PLACES or Path in kinds:
        value = _locate(key, value, folder)
    yield tuple(key.split(".")), value


def _locate(key: str, value: Any, folder: Path) -> Any:
    if isinstance(value, list | tuple):
        return [_locate(key, item, folder) for item in value]
    if not isinstance(value, str | os.PathLike):
        return value
    text = os.path.expanduser(value)  # noqa: PTH111 (`Path.expanduser` raises on a name like ~draft.txt)
    if not text or "\0" in text:
        raise InputError(f"{text!r} is not a path. Name a file.")
    if redact(text) != text:
        raise InputError(
            f"{redact(text)} was given with a password or a query, which is never read. "
            "Give credentials in the environment, such as HF_TOKEN or AWS_PROFILE, or download the file first."
        )
    refuse_address(value, f"`{key}`", _addresses_of(key))
    if is_address(text):
        return text
    if os.path.lexists(folder / text):
        return str(folder / text)
    if key in SAMPLES and MODULE_FUNCTION.fullmatch(text):
        return text
    return str(Path(glob.escape(str(folder)) if key in SAMPLES and glob.has_magic(text) else folder) / text)


def _addresses_of(key: str) -> tuple[str, ...]:
    if key in SAMPLES:
        return (IN_MEMORY, *BUCKETS)
    if key not in PLACES:
        return BUCKETS if key == "out" else ()
    return ("hf://",) if key.startswith("reading.") else ("hf://", "models:/", IN_MEMORY, *BUCKETS)


def _describe(error: ErrorDetails) -> str:
    # Past the setting, the location goes on with list positions and the names of a union's types.
    keys = accumulate(map(str, error["loc"]), lambda key, part: f"{key}.{part}")
    key = max((key for key in keys if key in all_fields()), key=len, default="")
    if error["type"] == "missing":
        return MISSING.get(key, f"The setting `{key}` is missing.")
    reason = error["msg"].removeprefix("Value error, ").replace("Input should", "It should").rstrip(".")
    if isinstance(error["input"], Mapping):
        return f"In `{key}`: {reason}." if key else f"{reason}."
    return f"`{key}` cannot be {error['input']!r:.200}. {reason}."
