"""The few lines that end a run."""

import shlex
import sys
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from rich.console import Console
from rich.text import Text

from calibrant.config.job import Job
from calibrant.config.loading import resolve_home
from calibrant.errors import printable
from calibrant.report.units import size
from calibrant.results import Outcome, Result, deciding
from calibrant.store.served import served

STYLES = {"PASSED": "bold green", "FAILED": "bold red", "pass": "green", "FAIL": "red", "warn": "bold yellow"}
NOTES_SHOWN = 6
ROWS_SHOWN = 5


def print_result(result: Result, job: Job, *, to_stderr: bool) -> None:
    console = Console(file=sys.stderr if to_stderr else sys.stdout, soft_wrap=True)
    for outcome in result.outcomes:
        styles = STYLES if outcome.verdict == outcome.status else STYLES | {"PASSED": STYLES["warn"]}
        for label, text in _lines(outcome, job):
            console.print(Text.assemble((f"{label:7}", styles.get(label, "dim")), printable(text)))


def _lines(outcome: Outcome, job: Job) -> Iterator[tuple[str, str]]:
    metrics, reused = outcome.metrics, sum(step.reused for step in outcome.steps)
    caveats = outcome.verdict.removeprefix(outcome.status)
    yield outcome.status.upper(), f"{outcome.model} for {outcome.target}{caveats}"
    yield from ((check.mark, check.message) for check in deciding(outcome.checks))
    yield from (("try", advice) for advice in outcome.advice)

    def change(figure: str) -> str:
        return " to ".join(size(metrics[f"{figure}_{kind}_bytes"]) for kind in ("fp32", "int8"))

    yield "size", f"{change('size')} ({metrics['size_ratio']:.2f}x); peak activations {change('peak_activations')}"
    if outcome.changed_places:
        yield "rows", f"changed most: {_places(outcome.changed_places[:ROWS_SHOWN])}"
    yield from (("note", note) for note in outcome.notes[:NOTES_SHOWN])
    if unshown := outcome.notes[NOTES_SHOWN:]:
        yield "note", unshown[0] if len(unshown) == 1 else f"{len(unshown)} more are in the report and in --json."
    yield "steps", f"{len(outcome.steps) - reused} run, {reused} reused"
    home = "" if job.home == resolve_home() else f" --home {shlex.quote(str(job.home))}"
    if outcome.passed and (outcome.out or not job.candidate):
        written = str(outcome.out.resolve()) if isinstance(outcome.out, Path) else outcome.out
        yield "model", written or f"not written; give --out FILE, or load {outcome.model_uri} from MLflow"
    if outcome.passed and outcome.oldest_runtime:
        yield "needs", f"ONNX Runtime {outcome.oldest_runtime} or later"
    if outcome.registration:
        yield "alias", outcome.registration.message
    is_up = outcome.tracking_uri.startswith("http") or served(job.home)
    hint = "" if is_up else f" (`calibrant serve{home}` starts the UI)"
    yield "run", f"{outcome.run_url}{hint}" if outcome.run_url else f"{outcome.mlflow_run_id} in {outcome.tracking_uri}"


def _places(places: Sequence[str]) -> str:
    """Says a file's name once: `dev.tsv line 12, 7, 40`."""
    parts = (place.rpartition(" ") for place in places)
    runs = groupby(parts, key=lambda part: part[0] + part[1])
    return ", ".join(start + ", ".join(part[2] for part in run) for start, run in runs)
