"""One artifact of the store, and the steps that led to it."""

from datetime import datetime
from pathlib import Path

from calibrant.inspection.models import ModelFacts, ModelOutline
from calibrant.inspection.references import Artifact
from calibrant.records import Record, Ref
from calibrant.store.runs import all_runs
from calibrant.store.steps import lineage


class Ancestor(Record):
    step: str
    artifact: Ref
    parents: tuple[Ref, ...]
    created: datetime


class ArtifactFacts(Record):
    artifact: Ref
    path: Path
    intact: bool
    runs: tuple[str, ...]
    """Those that have it as a step's result."""
    lineage: tuple[Ancestor, ...]
    """Each step after those that it depends on."""
    graph: ModelFacts | None


def describe_artifact(artifact: Artifact) -> ArtifactFacts:
    store, ref = artifact.store, artifact.ref
    intact = store.is_intact(ref)
    return ArtifactFacts(
        artifact=ref,
        path=artifact.path,
        intact=intact,
        runs=tuple(run.id for run in all_runs(store) if any(use.artifact == ref for use in run.steps)),
        lineage=tuple(
            Ancestor(step=step.name, artifact=step.artifact, parents=tuple(step.parents), created=step.created)
            for step in lineage(store, ref)
        ),
        graph=ModelOutline(artifact.path).facts() if intact and artifact.is_graph else None,
    )
