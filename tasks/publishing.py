"""What a run hands over: its outcomes and the model files."""

from contextlib import ExitStack
from pathlib import Path

from calibrant.buckets.results import upload_model
from calibrant.errors import redact
from calibrant.gate.verdict import Verdict
from calibrant.graph.memory.buffers import MemoryPlan
from calibrant.modelio.export import write_model
from calibrant.modelio.placing import move_folder, staging_beside
from calibrant.results import Outcome
from calibrant.store.graphs import get_graph
from calibrant.store.objects import Store, sync
from calibrant.store.runs import Artifacts
from calibrant.targets.oldest_runtime import oldest_runtime
from calibrant.targets.table import load_target
from calibrant.tasks.job_run import JobRun
from calibrant.tasks.lineage import Lineage
from calibrant.tasks.prefect_task import as_task


def judged_outcome(lineage: Lineage, model: str, target: str) -> Outcome:
    store, made = lineage.run.store, lineage.artifacts
    assert made.verdict
    verdict = Verdict.get(store, made.verdict)
    plans = {"peak_activations_fp32_bytes": made.plan_memory_fp32, "peak_activations_int8_bytes": made.plan_memory_int8}
    peaks = {name: float(MemoryPlan.get(store, plan).peak_bytes) for name, plan in plans.items() if plan}
    is_ours = made.fit and load_target(target).spelling == "operators"
    return Outcome(
        status="passed" if verdict.passed else "failed",
        error=None if verdict.passed else verdict.refusal,
        model=redact(model),
        target=target,
        oldest_runtime=oldest_runtime(get_graph(store, made.emit)) if is_ours and made.emit else None,
        tracking_uri=lineage.run.tracker.uri,
        metrics=verdict.metrics | peaks,
        checks=verdict.checks,
        changed_rows=verdict.changed_rows,
        changed_places=verdict.changed_places,
        advice=verdict.advice,
        notes=tuple(dict.fromkeys((*lineage.notes, *verdict.notes))),
        steps=lineage.steps,
    )


def write_outputs(run: JobRun) -> None:
    """The last thing that a run does, so that any failure leaves `out` as it was."""

    def write() -> None:
        """Writes each passed model to its file or folder."""
        outs = {pair: out for pair in run.outcomes if (out := run.job.out_of(*pair))}
        _write_together(run.store, {out: run.outcomes[pair] for pair, out in outs.items()})
        run.outcomes.update({pair: run.outcomes[pair].model_copy(update={"out": out}) for pair, out in outs.items()})

    if run.job.out:
        as_task(write, "write-model", Lineage(run))(wait_for=run.published)


def _write_together(store: Store, outcomes: dict[Path | str, Outcome]) -> None:
    """No local file is replaced until all are whole. A model's weights take their place before it does."""
    with ExitStack() as stack:
        moves, uploads = [], []
        for out, outcome in outcomes.items():
            graph = Artifacts.of(outcome.steps).emit
            assert graph
            if isinstance(out, str):
                uploads.append((graph, out))
                continue
            staged = stack.enter_context(staging_beside(out))
            files = write_model(store, graph, staged)
            moves += [(staged, out)] if staged.is_dir() else [(file, out.with_name(file.name)) for file in files[::-1]]
        for graph, address in uploads:
            upload_model(store, graph, address)
        for staged, place in moves:
            if staged.is_dir():
                move_folder(staged, place)
            else:
                staged.replace(place)
                sync(place.parent)
