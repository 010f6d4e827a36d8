"""From what the user named to the facts about it, with a word for its kind."""

from pathlib import Path

from calibrant.inspection.artifacts import describe_artifact
from calibrant.inspection.graph_diff import diff_graphs
from calibrant.inspection.models import ModelFile
from calibrant.inspection.references import Artifact, StoredRun, resolve
from calibrant.inspection.runs import RunLine, RunList, describe_run, diff_runs
from calibrant.records import Record
from calibrant.store.runs import all_runs
from calibrant.store.verify import existing_store


def describe(text: str | None, home: Path) -> tuple[str, Record]:
    if text is None:
        return "runs", RunList(runs=tuple(map(RunLine.of, all_runs(existing_store(home)))))
    found = resolve(text, home)
    if isinstance(found, StoredRun):
        return "run", describe_run(found)
    if isinstance(found, Artifact):
        return "artifact", describe_artifact(found)
    return "model", ModelFile(found).facts()


def compare(first: str, second: str, home: Path) -> tuple[str, Record]:
    before, after = resolve(first, home), resolve(second, home)
    if isinstance(before, StoredRun) and isinstance(after, StoredRun):
        return "runs", diff_runs(before, after)
    return "graphs", diff_graphs(_graph_file(before), _graph_file(after))


def _graph_file(found: Path | StoredRun | Artifact) -> Path:
    return found if isinstance(found, Path) else found.graph().path
