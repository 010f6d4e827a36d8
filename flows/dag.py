"""The DAG, as one function for each stage. The flow walks it with real steps, and `calibrant plan` with stand-ins.

So that `plan` is quick, this module imports neither the engine nor Prefect, and touches nothing but `steps` and `job`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Concatenate

from calibrant.config.job import Job
from calibrant.records import Ref
from calibrant.targets.pass_lists import pass_lists
from calibrant.targets.table import Target

if TYPE_CHECKING:
    from calibrant.data.split import Splits
    from calibrant.tasks.steps import Steps

type Stage[**Given, Made] = Callable[Concatenate[Steps, Given], Made]


@dataclass(frozen=True)
class Inputs:
    model: str
    source: Ref
    splits: Splits


@dataclass(frozen=True)
class Candidate(Inputs):
    """What a check reads."""

    emitted: Ref


@dataclass(frozen=True)
class Calibrated(Inputs):
    """What a model's targets share if they have the same passes."""

    graph: Ref
    plan: Ref
    statistics: Ref
    choosing_reference: Ref
    gate_reference: Ref
    size_limits: dict[str, Ref]
    """By target, if the job has a `max_size`."""


@dataclass(frozen=True)
class Prepared:
    """What every search for a target reads."""

    fit: Ref
    costs: Ref | None
    sensitivity: Ref | None


@dataclass(frozen=True)
class Quantized:
    fit: Ref
    choice: Ref
    emitted: Ref
    coverage: Ref


def stage[**Given, Made](title: str) -> Callable[[Stage[Given, Made]], Stage[Given, Made]]:
    """Prefect shows the function's steps as one bar with this title."""

    def decorate(function: Stage[Given, Made]) -> Stage[Given, Made]:
        def run(steps: Steps, /, *arguments: Given.args, **named: Given.kwargs) -> Made:
            return steps.stage(title, lambda: function(steps, *arguments, **named))

        return run

    return decorate


@stage("Inputs")
def read_inputs(steps: Steps, job: Job, model: str) -> Inputs:
    source = steps.load_model(model=model)
    if job.candidate:
        emitted = steps.load_candidate(source=source, candidate=job.candidate)
        name, spec = ("load-eval", job.eval) if job.eval else ("load-data", job.data)
        data = steps.padding(source=source, rows=steps.load_data(name, source=source, model=model, spec=spec))
        splits = steps.split(source=source, model=model, data=data, evaluation=None, options=None)
        return Candidate(model, source, splits, emitted)
    data = steps.padding(source=source, rows=steps.load_data(source=source, model=model, spec=job.data))
    evaluation = steps.load_data("load-eval", source=source, model=model, spec=job.eval) if job.eval else None
    evaluation = evaluation and steps.padding("eval-padding", source=source, rows=evaluation)
    splits = steps.split(source=source, model=model, data=data, evaluation=evaluation, options=job.split)
    return Inputs(model, source, splits)


@stage("Passes")
def run_passes(steps: Steps, source: Ref, passes: Sequence[str]) -> list[tuple[str, Ref]]:
    """Each pass with the graph that it leaves."""
    graph, rewritten = source, []
    for name in passes:
        graph = steps.run_pass(name, graph=graph, name=name)
        rewritten.append((name, graph))
    return rewritten


def calibrate(steps: Steps, job: Job, inputs: Inputs, passes: Sequence[str]) -> Calibrated:
    return _calibrate(steps, job, inputs, run_passes(steps, inputs.source, passes))


@stage("Calibration")
def _calibrate(steps: Steps, job: Job, inputs: Inputs, rewritten: list[tuple[str, Ref]]) -> Calibrated:
    source, splits, passes = inputs.source, inputs.splits, [name for name, _ in rewritten]
    graph = rewritten[-1][1] if rewritten else source
    plan = steps.plan(graph=graph, options=job.layers, least_share=job.gate.min_int8_share)
    size_limits = {
        target.name: steps.size_limit(source=source, graph=graph, plan=plan, target=target, max_size=job.max_size)
        for target in pass_lists(job).get(tuple(passes), ())
        if job.max_size is not None
    }
    started = [
        steps.reference(name, model=inputs.model, source=source, rows=rows)
        for name, rows in (("choosing-reference", splits.choosing), ("reference", splits.gate))
    ]
    choosing_reference, gate_reference = (wait() for wait in started)
    graph = steps.check_passes(source=source, passes=rewritten, rows=splits.statistics)
    shards = steps.calibrate(graph=graph, plan=plan, rows=splits.statistics, options=job.calibration)
    statistics = steps.merge_statistics(shards=shards)
    return Calibrated(
        inputs.model, source, splits, graph, plan, statistics, choosing_reference, gate_reference, size_limits
    )


@stage("Fit")
def prepare(steps: Steps, job: Job, calibrated: Calibrated, target: Target) -> Prepared:
    graph, plan, statistics = calibrated.graph, calibrated.plan, calibrated.statistics
    reference = calibrated.choosing_reference
    fit = steps.fit(
        graph=graph,
        plan=plan,
        statistics=statistics,
        target=target,
        precision=job.precision,
        options=job.fit,
        rows=calibrated.splits.statistics,
        four_bits=job.max_size is not None,
    )
    costs = sensitivity = None
    if job.precision == "auto" and job.max_size is None:
        costs = steps.costs(
            graph=graph,
            plan=plan,
            statistics=statistics,
            fit=fit,
            rows=calibrated.splits.choosing,
            target=target,
            batch_size=job.gate.timing.batch_size,
            threads=job.gate.timing.threads,
            machine=steps.machine,
        )
    if job.precision == "auto":
        sensitivity = steps.sensitivity(
            graph=graph, plan=plan, statistics=statistics, fit=fit, reference=reference, outputs=job.gate.outputs
        )
    return Prepared(fit, costs, sensitivity)


@stage("Search")
def quantize(steps: Steps, job: Job, calibrated: Calibrated, prepared: Prepared, target: Target) -> Quantized:
    graph, plan, statistics, fit = calibrated.graph, calibrated.plan, calibrated.statistics, prepared.fit
    choice = steps.search(
        graph=graph,
        plan=plan,
        statistics=statistics,
        fit=fit,
        reference=calibrated.choosing_reference,
        sensitivity=prepared.sensitivity,
        costs=prepared.costs,
        target=target,
        precision=job.precision,
        gate=job.gate,
        options=job.search,
        size_limit=calibrated.size_limits.get(target.name),
    )
    emitted = steps.emit(graph=graph, plan=plan, fit=fit, choice=choice, target=target)
    coverage = steps.coverage(
        source=graph, emitted=emitted, plan=plan, choice=choice, statistics=statistics, target=target
    )
    return Quantized(fit, choice, emitted, coverage)


@stage("Gate")
def judge(steps: Steps, job: Job, calibrated: Calibrated, quantized: Quantized, target: Target) -> Ref:
    emitted, rows = quantized.emitted, calibrated.splits.gate
    depth = steps.depth(graph=calibrated.graph, emitted=emitted, plan=calibrated.plan, fit=quantized.fit, rows=rows)
    return _gate(steps, job, calibrated, target, calibrated.gate_reference, emitted, quantized.coverage, depth)


def _gate(
    steps: Steps,
    job: Job,
    inputs: Inputs,
    target: Target,
    reference: Ref,
    emitted: Ref,
    coverage: Ref,
    depth: Ref | None = None,
) -> Ref:
    source, rows = inputs.source, inputs.splits.gate
    accuracy = steps.accuracy(emitted=emitted, reference=reference, target=target)
    in_use = try_in_use(steps, job, emitted, reference, target)
    timing = steps.speed(
        source=source,
        emitted=emitted,
        rows=rows,
        runtime=target.runtime,
        options=job.gate.timing,
        min_speedup=job.gate.min_speedup if job.precision == "auto" and target.speed_gated else 0.0,
        machine=steps.machine,
    )
    steps.plan_memory("plan-memory-fp32", graph=source, timing=timing)
    steps.plan_memory("plan-memory-int8", graph=emitted, timing=timing)
    return steps.verdict(
        source=source,
        emitted=emitted,
        accuracy=accuracy,
        in_use=in_use,
        depth=depth,
        timing=timing,
        coverage=coverage,
        options=job.gate,
        max_size=job.max_size,
    )


def try_in_use(steps: Steps, job: Job, emitted: Ref, reference: Ref, target: Target) -> Ref:
    said = "unread" if "skip-padded-outputs" in job.passes.extra else job.reading.padded_outputs
    is_read = None if said is None else said == "read"
    return steps.in_use(emitted=emitted, reference=reference, runtime=target.runtime, padded_outputs=is_read)


@stage("Gate")
def check(steps: Steps, job: Job, candidate: Candidate, target: Target) -> None:
    """The gate alone, for a model that was quantized elsewhere."""
    reference = steps.reference(model=candidate.model, source=candidate.source, rows=candidate.splits.gate)()
    coverage = steps.file_coverage("coverage", source=candidate.source, emitted=candidate.emitted, target=target)
    _gate(steps, job, candidate, target, reference, candidate.emitted, coverage)


def reach_verdict(steps: Steps, job: Job, calibrated: Calibrated, target: Target, *, retry: bool = True) -> None:
    """All that a target does by itself. With `retry`, a plan that the gate refuses is followed by a safer one."""
    prepared = prepare(steps, job, calibrated, target)
    first = quantize(steps, job, calibrated, prepared, target)
    verdict = judge(steps, job, calibrated, first, target)
    if retry and (safer := steps.safer_search(choice=first.choice, verdict=verdict, options=job.search)):
        second = quantize(steps, job.model_copy(update={"search": safer}), calibrated, prepared, target)
        if second.emitted != first.emitted:
            judge(steps, job, calibrated, second, target)
