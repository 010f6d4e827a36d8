"""A run as `inspect` shows it, and how two runs differ."""

from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

from calibrant.inspection.references import StoredRun
from calibrant.records import Record
from calibrant.report.account import Account, LayerRow, Scale
from calibrant.results import Check, Status, StepUse
from calibrant.store.runs import RunRecord
from calibrant.store.steps import read_step, refs_in


class RunLine(Record):
    id: str
    job: str
    model: str
    target: str
    created: datetime
    verdict: Status

    @classmethod
    def of(cls, run: RunRecord) -> RunLine:
        return cls(**dict(run), verdict=run.status)


class RunList(Record):
    runs: tuple[RunLine, ...]


class RunFacts(RunLine):
    checks: tuple[Check, ...] = ()
    metrics: dict[str, float] = {}  # noqa: RUF012 (pydantic copies it)
    changed_places: tuple[str, ...] = ()
    layers_at_fault: tuple[str, ...] = ()
    advice: tuple[str, ...] = ()
    notes: tuple[str, ...]
    layers: tuple[LayerRow, ...]
    scales: tuple[Scale, ...]
    steps: tuple[StepUse, ...]


Pairs = dict[str, tuple[Any, Any]]


class RunDiff(Record):
    same: bool
    """Whether both made the same INT8 model."""
    first: RunLine
    second: RunLine
    inputs: tuple[str, ...]
    """Those of `model`, `data` and `eval` whose content differs."""
    settings: Pairs
    """By the first step that reads each."""
    steps: tuple[str, ...]
    """Those whose results differ, in order."""
    metrics: Pairs
    precisions: Pairs
    scales: Pairs


def describe_run(run: StoredRun) -> RunFacts:
    account = Account.of(run.store, run.record)
    found = {"notes": account.all_notes, "layers": account.layers, "scales": account.scales, "steps": account.steps}
    return RunFacts.model_validate(dict(RunLine.of(run.record)) | dict(account.verdict or ()) | found)


def diff_runs(first: StoredRun, second: StoredRun) -> RunDiff:
    both = describe_run(first), describe_run(second)
    made = [{use.name: use.artifact for use in run.steps} for run in both]
    steps, settings = _differing(*made), [_settings(run) for run in (first, second)]
    shared = {name: (before, after) for name, (before, after) in _differing(*settings).items() if _in_all(name, made)}
    one, other = first.record.artifacts, second.record.artifacts
    return RunDiff(
        same=one.emit is not None and one.emit == other.emit,
        first=RunLine.of(first.record),
        second=RunLine.of(second.record),
        inputs=tuple(_differing(one.inputs, other.inputs)),
        settings=_first_readers(shared),
        steps=tuple(steps),
        metrics=_paired(*(run.metrics for run in both)),
        precisions=_differing(*({layer.name: layer.precision for layer in run.layers} for run in both)),
        scales=_differing(*({each.variable: each.scale for each in run.scales} for run in both)),
    )


def _paired(first: Mapping[str, Any], second: Mapping[str, Any]) -> Pairs:
    return {name: (first.get(name), second.get(name)) for name in {**first, **second}}


def _differing(first: Mapping[str, Any], second: Mapping[str, Any]) -> Pairs:
    return {name: pair for name, pair in _paired(first, second).items() if pair[0] != pair[1]}


def _settings(run: StoredRun) -> dict[str, Any]:
    """Each step's arguments, as `step: argument.key`, but for artifacts and files' digests."""
    records = ((use.name, read_step(run.store.steps / f"{use.key}.json")) for use in run.record.steps)
    return {
        f"{step}: {key}": value
        for step, record in records
        if record
        for key, value in _flattened(record.inputs)
        if key != "sha256" and not refs_in(value)
    }


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _in_all(setting: str, made: list[dict[str, Any]]) -> bool:
    return all(setting.partition(":")[0] in steps for steps in made)


def _first_readers(settings: Pairs) -> Pairs:
    """Several steps read one setting."""
    names: dict[str, str] = {}
    for name, pair in settings.items():
        names.setdefault(f"{name.split()[-1].rpartition('.')[2]} {pair}", name)
    return {name: settings[name] for name in names.values()}
