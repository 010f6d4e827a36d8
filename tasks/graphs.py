"""Steps on the float graph."""

from pathlib import Path
from typing import Any

from calibrant.graph.memory import buffers as memory
from calibrant.modelio import load as source
from calibrant.passes import equivalence, runner
from calibrant.records import Ref
from calibrant.store.objects import Store, file_digest
from calibrant.tasks.step import Step


def _load_model(store: Store, *, path: Path) -> Ref:
    """Checks the source model and stores it as it is."""
    return source.load_model(store, path)


def _model_content(arguments: dict[str, Any]) -> dict[str, object]:
    return {"sha256": [file_digest(path) for path in source.model_files(arguments["path"])]}


def _with_pass_version(arguments: dict[str, Any]) -> dict[str, object]:
    return arguments | {"version": runner.pass_version(arguments["name"])}


load_model = Step("load-model", _load_model, identify=_model_content, local=True)
run_pass = Step("pass", runner.run_pass, identify=_with_pass_version)
check_passes = Step("check-passes", equivalence.check_passes)
plan_memory = Step("plan-memory", memory.plan_memory)
