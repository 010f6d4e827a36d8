"""Writes a stored graph or a run's report to a file. A model that did not pass is written only on request."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from calibrant.buckets.results import check_address, upload_model
from calibrant.errors import GateError, InputError
from calibrant.inspection.references import REGISTRY, Artifact, StoredRun, registered_run, resolve
from calibrant.modelio.destination import check_destination
from calibrant.modelio.export import write_file, write_model
from calibrant.modelio.locate import model_files
from calibrant.modelio.stored_folder import stored_folder
from calibrant.records import Destination, Record
from calibrant.report.account import Account
from calibrant.report.page import render_page
from calibrant.store.objects import Store, file_digest
from calibrant.store.runs import RunRecord, all_runs
from calibrant.store.steps import all_steps


class Export(Record):
    files: tuple[Destination, ...]
    run: str | None
    gate: str | None
    """`passed`, `failed` or `unjudged`; None for a float graph, which no gate applies to."""
    warning: str | None = None


def export(text: str, home: Path, out: Path | str | None, *, allow_failed: bool) -> Export:
    found = registered_run(text, home) if text.startswith(REGISTRY) else resolve(text, home)
    if isinstance(found, Path):
        raise InputError(f"{text} is a model file already. Name a run or an artifact: `calibrant inspect` lists runs.")
    with found.store.lease():
        if out and Path(out).suffix.lower() == ".html":
            if isinstance(out, str):
                raise InputError("A report is not written to a bucket. Use a path on this machine.")
            return _export_report(found, out)
        return _export_graph(found.graph(), out, allow_failed)


def _export_report(found: StoredRun | Artifact, out: Path) -> Export:
    if not isinstance(found, StoredRun) or not found.record.artifacts.verdict:
        raise InputError("Only a run that reached a verdict has a report.")
    _check_out(found.store, out)
    page = render_page(Account.of(found.store, found.record))
    out.parent.mkdir(parents=True, exist_ok=True)
    write_file(out, [page.encode()])
    return Export(files=(out,), run=found.record.id, gate=found.record.status)


def _export_graph(graph: Artifact, out: Path | str | None, allow_failed: bool) -> Export:
    run, is_float = _latest_run_with(graph)
    gate, warning = (None, None) if is_float else _standing(graph.store, run)
    if warning and not allow_failed:
        raise GateError(f"{warning} To write it all the same, add --allow-failed.")
    is_folder = stored_folder(graph.store, graph.ref) is not None
    name = f"{'fp32' if is_float else 'int8' if gate == 'passed' else gate}-{graph.ref[:12]}"
    out = out or Path(name if is_folder else f"{name}.onnx")
    files: Sequence[Path | str]
    if isinstance(out, str):
        check_address(graph.store, out, {each.model for each in all_runs(graph.store)}, is_folder=is_folder)
        files = upload_model(graph.store, graph.ref, out)
    else:
        _check_out(graph.store, out, is_folder=is_folder)
        files = write_model(graph.store, graph.ref, out)
    return Export(files=tuple(files), run=run.id if run else None, gate=gate, warning=warning)


def _latest_run_with(graph: Artifact) -> tuple[RunRecord | None, bool]:
    """Also whether the graph is known to be a float one."""
    for run in [graph.run] if graph.run else reversed(all_runs(graph.store)):
        if any(use.artifact == graph.ref for use in run.steps):
            return run, run.artifacts.emit != graph.ref
    return None, False


def _standing(store: Store, run: RunRecord | None) -> tuple[str, str | None]:
    verdict = Account.of(store, run).verdict if run else None
    if verdict is None:
        return "unjudged", "This model was never judged by the gate."
    if verdict.passed:
        return "passed", None
    return "failed", f"This model failed the gate: {'; '.join(verdict.failures)}."


def _check_out(store: Store, out: Path, *, is_folder: bool = False) -> None:
    sources: list[Path] = []
    if out.is_file():
        if out.suffix.lower() not in (".onnx", ".html"):
            raise InputError(f"--out {out} exists, and is neither a model nor a report. Name another file.")
        # By content too: the source may have moved with its project.
        read = {digest for step in all_steps(store) if step.name == "load-model" for digest in step.inputs["sha256"]}
        sources += [out] if file_digest(out) in read else []
    if out.exists():
        for model in {run.model for run in all_runs(store)}:
            with suppress(InputError):
                sources += model_files(Path(model))
    check_destination(out, sources, is_folder=is_folder)
