"""What an MLflow run holds. Samples appear by digest and row number, never by content.

This runs in the flow's process, so that the tracker's does not have to import the engine.
"""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from calibrant.data.split import Splits
from calibrant.data.stored import StoredRows, get_index
from calibrant.graph.signature import signature_of
from calibrant.modelio.export import write_model
from calibrant.modelio.stored_folder import StoredFolder
from calibrant.records import Ref
from calibrant.report.account import Account
from calibrant.report.page import render_report
from calibrant.results import Outcome, StepUse
from calibrant.store.graphs import get_graph
from calibrant.store.objects import REF_PATTERN, Store
from calibrant.store.runs import Artifacts
from calibrant.tracking.logged_models import ModelFile
from calibrant.tracking.runs import Contents


def gather(store: Store, outcome: Outcome, folder: Path) -> Contents:
    """Writes a run's files below `folder`."""
    made = Artifacts.of(outcome.steps)
    _write_files(store, outcome, folder / "run")
    model = None
    if outcome.passed and made.emit:
        graph = get_graph(store, made.emit)
        path, signature = (
            folder / ("model" if StoredFolder.of(graph) else "model/model.onnx"),
            signature_of(graph).leading,
        )
        write_model(store, made.emit, path)
        ports = ([(p.name, p.dtype, p.shape) for p in side] for side in (signature.inputs, signature.outputs))
        model = ModelFile(path, made.emit, *ports)
    # Of the content as it was read, so the same rows have the same digest whatever their file is called.
    digests = {name: Path(ref).stem for name, ref in (made.inputs | {"int8": made.emit}).items() if ref}
    read = (("data", made.load_data, "calibration"), ("eval", made.load_eval, "evaluation"))
    datasets = [(name, store.path(ref), use, len(_row_numbers(store, ref))) for name, ref, use in read if ref]
    curves = list(_curves(Account(store, None, outcome.model, outcome.target, outcome.steps)))
    return Contents(folder / "run", model, digests, datasets, curves)


def _curves(run: Account) -> Iterator[tuple[str, float, int]]:
    """Metrics by trial and by layer, numbered as in the report.

    MLflow takes a curve's last point for the run's figure, so the chosen trial and the worst layer come again last.
    """
    trials = run.choice.trials if run.choice else ()
    for number, trial in enumerate([*trials, *(trial for trial in trials if trial.chosen)], 1):
        figures = {"sqnr_db": trial.sqnr_db, "strain": trial.budget_share, "predicted_speedup": trial.predicted_speedup}
        figures["integer_layers"] = sum(count for precision, count in trial.layers.items() if precision.is_integer)
        yield from ((f"trial_{name}", value, number) for name, value in figures.items() if value is not None)
    for number, layer in enumerate([*run.layers, *run.most_sensitive[:1]], 1):
        if layer.sensitivity is not None:
            yield "layer_sensitivity", layer.sensitivity, number


def _write_files(store: Store, outcome: Outcome, folder: Path) -> None:
    (folder / "steps").mkdir(parents=True)
    listed = []
    graphs: dict[Ref, str] = {}
    for number, step in enumerate(outcome.steps, 1):
        files = {f"steps/{number:02}-{name}": ref for name, ref in _readable_parts(store, step)}
        if step.artifact.endswith(".onnx"):
            # A pass that changed nothing has the file of the step before it.
            files = {graphs.setdefault(ref, name): ref for name, ref in files.items()}
        for name, ref in files.items():
            shutil.copyfile(store.path(ref), folder / name)
        listed.append(step.model_dump(mode="json") | {"files": list(files)})
    if split := Artifacts.of(outcome.steps).split:
        splits = Splits.get(store, split)
        rows = {"statistics": splits.statistics, "choosing": splits.choosing, "gate": splits.gate}
        _write_json(folder / "rows.json", {name: _row_numbers(store, ref) for name, ref in rows.items()})
    _write_json(folder / "steps.json", listed, indent=1)
    if outcome.checks:
        (folder / "report.html").write_text(render_report(store, outcome), encoding="utf-8")


def _readable_parts(store: Store, step: StepUse) -> Iterator[tuple[str, Ref]]:
    """A step's graph, table or document, and a document's tables. Weights and sampled values stay in the store."""
    suffix = Path(step.artifact).suffix
    if suffix in (".onnx", ".json", ".parquet"):
        yield step.name + suffix.replace(".onnx", ".no-weights.onnx"), step.artifact
    if suffix == ".json":
        for field, value in json.loads(store.path(step.artifact).read_bytes()).items():
            if isinstance(value, str) and value.endswith(".parquet") and REF_PATTERN.fullmatch(value.encode()):
                yield f"{step.name}.{field}.parquet", Ref(value)


def _row_numbers(store: Store, rows: Ref) -> list[int]:
    return sorted(get_index(store, StoredRows.get(store, rows))["row"].tolist())


def _write_json(path: Path, value: Any, indent: int | None = None) -> None:
    path.write_text(json.dumps(value, indent=indent), encoding="utf-8")
