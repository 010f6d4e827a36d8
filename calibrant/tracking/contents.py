"""What an MLflow run holds besides its metrics. Samples appear by digest and row number, never by content."""

import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mlflow.entities import Dataset, DatasetInput, InputTag

from calibrant.data.splitting import Splits
from calibrant.data.stored import StoredRows, get_index
from calibrant.report.page import render_report
from calibrant.results import Outcome
from calibrant.store.runs import StepUse
from calibrant.store.store import REF_PATTERN, Ref, Store

DIGESTS = {"load-model": "model", "load-data": "data", "load-eval": "eval", "emit": "int8"}
CONTEXTS = {"load-data": "calibration", "load-eval": "evaluation"}
LONGEST_DIGEST = 32

Made = Mapping[str, Ref]


def digests(made: Made) -> dict[str, str]:
    """Of the content as it was read, so the same rows have the same digest whatever their file is called."""
    return {f"calibrant.digest.{name}": Path(made[step]).stem for step, name in DIGESTS.items() if step in made}


def datasets(store: Store, made: Made) -> list[DatasetInput]:
    def describe(step: str, context: str) -> DatasetInput:
        source = json.dumps({"uri": str(store.path(made[step]))})
        profile = json.dumps({"num_rows": len(_row_numbers(store, made[step]))})
        dataset = Dataset(DIGESTS[step], made[step][:LONGEST_DIGEST], "local", source, profile=profile)
        return DatasetInput(dataset, [InputTag("mlflow.data.context", context)])

    return [describe(step, context) for step, context in CONTEXTS.items() if step in made]


def write_files(store: Store, outcome: Outcome, folder: Path) -> None:
    (folder / "steps").mkdir(parents=True)
    listed = []
    for number, step in enumerate(outcome.steps, 1):
        files = {f"steps/{number:02}-{name}": ref for name, ref in _readable_parts(store, step)}
        for name, ref in files.items():
            shutil.copyfile(store.path(ref), folder / name)
        listed.append(step.model_dump(mode="json") | {"files": list(files)})
        if step.name == "split":
            splits = Splits.get(store, step.artifact)
            rows = {"statistics": splits.statistics, "choosing": splits.choosing, "gate": splits.gate}
            _write_json(folder / "rows.json", {name: _row_numbers(store, ref) for name, ref in rows.items()})
    _write_json(folder / "steps.json", listed, indent=1)
    if outcome.checks:
        (folder / "report.html").write_text(render_report(store, outcome), encoding="utf-8")


def _readable_parts(store: Store, step: StepUse) -> Iterator[tuple[str, Ref]]:
    """A step's graph, table or document, and a document's tables. Weights and sampled values stay in the store."""
    suffix = Path(step.artifact).suffix
    if suffix in (".onnx", ".json", ".parquet"):
        yield step.name + suffix, step.artifact
    if suffix == ".json":
        for field, value in json.loads(store.path(step.artifact).read_bytes()).items():
            if isinstance(value, str) and value.endswith(".parquet") and REF_PATTERN.fullmatch(value.encode()):
                yield f"{step.name}.{field}.parquet", Ref(value)


def _row_numbers(store: Store, rows: Ref) -> list[int]:
    return sorted(get_index(store, StoredRows.get(store, rows))["row"].tolist())


def _write_json(path: Path, value: Any, indent: int | None = None) -> None:
    path.write_text(json.dumps(value, indent=indent), encoding="utf-8")
