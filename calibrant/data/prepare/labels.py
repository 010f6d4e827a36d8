"""Labels as the metric needs them: numbers (classes may come as names), or a text, tags or boxes."""

import json
import math
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from calibrant.arrays import Array
from calibrant.config.metrics import AUTO, MetricSpec, RaggedLabels
from calibrant.config.reading import ReadOptions
from calibrant.data.formats.numbers import as_numbers, parse_number
from calibrant.data.formats.table import CellError, is_blank, listed, quoted
from calibrant.data.prepare.companions import Companions
from calibrant.data.prepare.input_roles import InputRoles
from calibrant.errors import InputError

MAX_CLASSES = 100_000


class Labels:
    """Names are numbered as they come, and turned into the model's classes once all are known."""

    def __init__(self, options: ReadOptions, roles: InputRoles, metric: MetricSpec) -> None:
        self._options, self._count, self._metric = options, roles.class_count, metric
        is_classifier = metric.labels == "class" and len(roles.outputs) == 1 and (self._count or 0) > 1
        self._limit = (self._count or 0) if is_classifier else math.inf
        self.ragged = next((kind for kind in _RAGGED if kind == metric.labels), None)
        self._past_limit: str | None = None
        self._stated = {_key(name) for name in options.classes or ()}
        self._names: dict[str, int] = {}
        self._first_seen: list[tuple[str, str]] = []
        self._has_numbers = False

    def read(self, cell: Any, place: Callable[[], str]) -> Array | None:
        if is_blank(cell):
            if self.ragged == "text":
                # Taken for silence, a missing one would count all that was heard as errors of both models.
                raise CellError("the transcript is empty. Write it, or leave the row out")
            return None
        if self.ragged:
            return np.frombuffer(json.dumps(_RAGGED[self.ragged](cell)).encode(), np.uint8)
        label = self._parse(cell, place)
        if not np.isfinite(label).all():
            raise CellError("the label is NaN or infinite")
        if self._has_numbers and not self._past_limit and label.size == 1 and label.item() >= self._limit:
            self._past_limit = f"{place()}: the label is {label.item():g}"
        return label

    def number_of(self, companions: Companions) -> Callable[[str], int | None]:
        """Gives the model's class of a name."""
        known = self._known(companions)
        return lambda name: known.get(_key(name))

    def check_range(self) -> None:
        """For labels that are all whole numbers, and so are taken for classes."""
        if self._past_limit:
            raise InputError(
                f"{self._past_limit}, but the model has only {self._count} classes, numbered from 0. "
                "Fix the labels, or turn the metric off with --metric none."
            )

    def _parse(self, cell: Any, place: Callable[[], str]) -> Array:
        if isinstance(cell, list | tuple) and cell and all(isinstance(part, str) for part in cell):
            return np.array([self._read_text(part, place) for part in cell], np.float64)
        if isinstance(cell, str) and not cell.lstrip().startswith("["):
            return np.array(self._read_text(cell, place), np.float64)
        label = as_numbers(cell).astype(np.float64)
        self._check_unmixed(cell, is_name=False)
        return label

    def classes(self, companions: Companions) -> tuple[tuple[int, ...] | None, str]:
        """The class of each name in the order of first sight, and a note. None where the names cannot be used."""
        if not self._names:
            return (), ""
        known = self._known(companions)
        unknown = [seen for key, seen in zip(self._names, self._first_seen, strict=True) if key not in known]
        if not unknown:
            return tuple(known[key] for key in self._names), ""
        fix = "List the names in the order of the model's scores: --set 'reading.classes=[FIRST, SECOND]'."
        if not known and self._count in (len(self._names), 1 if len(self._names) == 2 else 0):
            numbers = {key: number for number, key in enumerate(sorted(self._names))}
            note = f"Classes were numbered in alphabetical order: {listed(numbers)}. Set reading.classes if it differs."
            return tuple(numbers[key] for key in self._names), note
        name, place = unknown[0]
        reason = f"is none of the model's classes ({listed(known)})" if known else "is a name of no known class number"
        if self._options.label or self._options.classes or self._metric is not AUTO:
            raise InputError(f"{place}: the label {quoted(name)} {reason}. {fix}")
        return None, f"The labels were not used: that of {place} {reason}. {fix}"

    def _read_text(self, text: str, place: Callable[[], str]) -> float:
        key = _key(text)
        number = None if key in self._stated or key in self._names else parse_number(text)
        self._check_unmixed(text, is_name=number is None)
        if number is not None:
            return number
        if key not in self._names:
            if len(self._names) == MAX_CLASSES:
                raise CellError(f"there are more than {MAX_CLASSES:,} different labels")
            self._names[key] = len(self._names)
            self._first_seen.append((text.strip(), place()))
        return self._names[key]

    def _check_unmixed(self, cell: object, *, is_name: bool) -> None:
        self._has_numbers |= not is_name
        if self._has_numbers and is_name:
            raise CellError(f"the label {quoted(cell)} is not a number, as those before it are")
        if self._has_numbers and self._names:
            name, place = self._first_seen[0]
            raise InputError(f"{place}: the label {quoted(name)} is not a number, as {quoted(cell)} after it is.")

    def _known(self, companions: Companions) -> dict[str, int]:
        if self._options.classes:
            return {_key(name): number for number, name in enumerate(self._options.classes)}
        names = companions.class_names
        # ImageNet's names are lists of synonyms. One that two classes share names neither.
        classes: dict[str, set[int]] = {}
        for number, name in names.items():
            for synonym in name.split(","):
                classes.setdefault(_key(synonym), set()).add(number)
        known = {key: min(numbers) for key, numbers in classes.items() if len(numbers) == 1}
        known |= {_key(name): number for number, name in names.items() if "," in name}
        placeholders = all(key == f"label_{number}" for key, number in known.items())
        return {} if placeholders and known.keys().isdisjoint(self._names) else known


def _as_text(cell: object) -> str:
    if not isinstance(cell, str | int | np.integer):
        raise CellError(f"the label {quoted(cell)} is not a text")
    return str(cell).strip()


def _as_tags(cell: Any) -> list[str]:
    """From a list of names or numbers, or from one text with spaces between them."""
    with suppress(ValueError, RecursionError):
        if isinstance(cell, str):
            cell = json.loads(cell) if cell.lstrip().startswith("[") else cell.split()
    if not (isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) == 1):
        raise CellError(f"the label {quoted(cell)} is not a list of tags")
    return list(map(_as_text, cell))


_RAGGED: dict[RaggedLabels, Callable[[Any], object]] = {"text": _as_text, "tags": _as_tags, "boxes": np.ndarray.tolist}


def _key(name: str) -> str:
    return "_".join(unicodedata.normalize("NFKC", name).casefold().split())
