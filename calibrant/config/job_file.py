"""Reading the YAML of a job file."""

from pathlib import Path
from typing import Any

import yaml

from calibrant.config.addresses import refuse_address
from calibrant.errors import InputError

MAX_BYTES = 1 << 20
MAX_DEPTH = 16
WORDS = {"true": True, "false": False, "null": None}


def read_job_file(path: Path) -> dict[str, Any]:
    refuse_address(path, "a job file")
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the job file {path}: {error.strerror}.") from error
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is too large for a job file: the limit is 1 MiB.")
    settings = parse_yaml(content, str(path))
    if not isinstance(settings, dict):
        raise InputError(f"{path} should hold settings as `key: value` lines, starting with `model:` and `data:`.")
    return settings


def parse_yaml(content: bytes | str, source: str) -> Any:
    """Scalars other than `WORDS` stay text for the schema to convert: a column called `no` keeps its name."""
    try:
        _check_shape(content)
        return _value_of(yaml.compose(content, yaml.SafeLoader))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{source}{line}: {error.problem}. Text with `*`, `{{` or `: ` in it needs quotes.") from error
    except yaml.YAMLError as error:
        raise InputError(f"{source} is not UTF-8 text. Save it as UTF-8.") from error
    except ValueError as error:
        raise InputError(f"{source}, {error}.") from error


def _check_shape(content: bytes | str) -> None:
    depth = 0
    for event in yaml.parse(content, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise _problem(event, f"settings nest deeper than the limit of {MAX_DEPTH} levels")
        if isinstance(event, yaml.AliasEvent):
            raise _problem(event, "aliases are not read. Write the value out, in quotes if it starts with `*`")


def _value_of(node: yaml.Node | None) -> Any:
    if node is None or node.tag.endswith(":null"):
        return None
    if isinstance(node, yaml.SequenceNode):
        return [_value_of(item) for item in node.value]
    if not isinstance(node, yaml.MappingNode):
        return node.value if getattr(node, "style", None) else WORDS.get(node.value, node.value)
    mapping = {}
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _problem(key, "text that starts with `{` or `[` needs quotes")
        if key.value in mapping:
            raise _problem(key, f"`{key.value}` is set twice. Keep one")
        mapping[key.value] = _value_of(value)
    return mapping


def _problem(place: Any, text: str) -> ValueError:
    return ValueError(f"line {place.start_mark.line + 1}: {text}")
