"""The main flow.

load model -> passes -> plan -> calibrate (shards, merged) -> fit -> search -> emit -> gate -> publish
load data  -> split ------------^                                    ^                 ^
                '----> FP32 reference outputs -----------------------'-----------------'
"""

import math
from dataclasses import dataclass, replace

from prefect import flow

from calibrant.config.job import Job
from calibrant.data.dataset import Dataset
from calibrant.errors import hiding_credentials
from calibrant.evaluate.metrics.custom import metric_source
from calibrant.evaluate.reference import Reference
from calibrant.flows.cluster import for_each_model
from calibrant.flows.inputs import Inputs, read_inputs
from calibrant.flows.outline import passes_of
from calibrant.gate.speed import Timing
from calibrant.records import Ref
from calibrant.results import Result
from calibrant.runtime.machine import machine
from calibrant.targets.table import Target, load_target
from calibrant.tasks import gate as validation
from calibrant.tasks import graphs, publishing, quantization, registering
from calibrant.tasks.lineage import Lineage
from calibrant.tasks.run import Run, open_run
from calibrant.tasks.tracked_run import TrackedRuns


@dataclass(frozen=True)
class Calibrated:
    """What all of a model's targets share."""

    inputs: Inputs
    graph: Ref
    plan: Ref
    statistics: Ref
    gate_reference: Ref
    choosing_reference: Ref


def run_job(job: Job) -> Result:
    """Quantizes each model for each target. A failed gate is raised, so the flow run fails too."""
    with hiding_credentials(), open_run(job) as run:
        try:
            try:
                for_each_model(run, quantize_model)
            finally:
                publishing.summarize(run)
            run.require_passed()
            publishing.write_outputs(run)
        except Exception as error:
            raise run.failure(error) from error
        return run.result()


def quantize_flow(job: Job) -> Result:
    """The job is no parameter of the flow run: Prefect would store it, with any credentials in its addresses."""

    @flow(name="calibrant", flow_run_name=lambda: job.name, description=run_job.__doc__, persist_result=False)
    def run() -> Result:
        return run_job(job)

    return run()


def quantize_model(run: Run, model: str) -> None:
    job = run.job
    shared = Lineage(run, job.title_of(model) if len(job.model) > 1 else "")
    with TrackedRuns(shared, model) as tracked:
        calibrated = calibrate(shared, read_inputs(shared, model))
        for target in map(load_target, job.target):
            lineage = tracked.lineage_for(target.name)
            emitted, coverage = quantize(lineage, calibrated, target)
            validate(lineage, calibrated, target, emitted, coverage)
            registering.report_drift(lineage, model, target.name)
            registering.register(lineage, model, target.name, after=tracked.publish(target.name))


def calibrate(lineage: Lineage, inputs: Inputs) -> Calibrated:
    job, source, splits = lineage.run.job, inputs.source, inputs.splits
    graph, passes = source, []
    for name in passes_of(job):
        graph = graphs.run_pass.named(name)(lineage, graph=graph, name=name)
        passes.append((name, graph))
    plan = quantization.plan_layers(lineage, graph=graph, options=job.layers)

    references = [
        validation.reference_outputs.named(name).start(
            lineage, source=source, rows=rows, outputs=job.gate.outputs, metric=job.gate.metric
        )
        for name, rows in (("choosing-reference", splits.choosing), ("reference", splits.gate))
    ]
    choosing_reference, gate_reference = (wait() for wait in references)
    graph = graphs.check_passes(lineage, source=source, passes=passes, rows=splits.statistics)

    rows = len(Dataset(lineage.run.store, splits.statistics))
    count = math.ceil(rows / job.execution.shard_rows)
    started = [
        quantization.collect_statistics.named(f"calibrate-{index + 1}" if index else "calibrate").start(
            lineage, graph=graph, plan=plan, rows=splits.statistics, options=job.calibration, shard=(index, count)
        )
        for index in range(count)
    ]
    statistics = quantization.merge_statistics(lineage, shards=[wait() for wait in started])
    return Calibrated(inputs, graph, plan, statistics, gate_reference, choosing_reference)


def quantize(lineage: Lineage, calibrated: Calibrated, target: Target) -> tuple[Ref, Ref]:
    """Gives the INT8 graph and the account of its layers."""
    job, graph, plan, statistics = lineage.run.job, calibrated.graph, calibrated.plan, calibrated.statistics
    reference = calibrated.choosing_reference
    fit = quantization.fit_layers(
        lineage, graph=graph, plan=plan, statistics=statistics, target=target, precision=job.precision, options=job.fit
    )
    costs = sensitivity = None
    if job.precision == "auto":
        costs = quantization.measure_costs(
            lineage,
            graph=graph,
            plan=plan,
            statistics=statistics,
            fit=fit,
            rows=calibrated.inputs.splits.choosing,
            target=target,
            batch_size=job.gate.timing.batch_size,
            threads=job.gate.timing.threads,
            machine=machine(),
        )
        sensitivity = quantization.measure_sensitivity(
            lineage, graph=graph, plan=plan, statistics=statistics, fit=fit, reference=reference, gate=job.gate
        )
    choice = quantization.choose_precisions(
        lineage,
        graph=graph,
        plan=plan,
        statistics=statistics,
        fit=fit,
        reference=reference,
        sensitivity=sensitivity,
        costs=costs,
        target=target,
        precision=job.precision,
        gate=job.gate,
        options=job.search,
    )
    emitted = quantization.emit(lineage, graph=graph, plan=plan, fit=fit, choice=choice, target=target)
    return emitted, quantization.measure_coverage(
        lineage, emitted=emitted, plan=plan, choice=choice, statistics=statistics, target=target
    )


def validate(lineage: Lineage, calibrated: Calibrated, target: Target, emitted: Ref, coverage: Ref) -> None:
    job, source = lineage.run.job, calibrated.inputs.source
    accuracy = measure_accuracy(lineage, emitted, calibrated.gate_reference, target)
    rows = calibrated.inputs.splits.gate
    depth = validation.measure_depth(
        lineage, graph=calibrated.graph, emitted=emitted, plan=calibrated.plan, fit=lineage.artifacts["fit"], rows=rows
    )
    timing = validation.measure_speed(
        lineage,
        source=source,
        emitted=emitted,
        rows=rows,
        runtime=target.runtime,
        options=job.gate.timing,
        min_speedup=job.gate.min_speedup if job.precision == "auto" and target.speed_gated else 0.0,
        machine=machine(),
    )
    shapes = Timing.get(lineage.run.store, timing).shapes
    graphs.plan_memory.named("plan-memory-fp32")(lineage, graph=source, shapes=shapes)
    graphs.plan_memory.named("plan-memory-int8")(lineage, graph=emitted, shapes=shapes)
    validation.judge(
        lineage,
        source=source,
        emitted=emitted,
        accuracy=accuracy,
        depth=depth,
        timing=timing,
        coverage=coverage,
        options=job.gate,
    )


def measure_accuracy(lineage: Lineage, emitted: Ref, reference: Ref, target: Target) -> Ref:
    """On a cluster, many rows are run in shards first. One machine has no need to store their outputs."""
    job = lineage.run.job
    count = math.ceil(Reference.get(lineage.run.store, reference).row_limit / job.execution.shard_rows)
    started = [
        validation.run_shard.named(f"validate-{index + 1}").start(
            lineage, emitted=emitted, reference=reference, runtime=target.runtime, shard=(index, count)
        )
        for index in range(count if job.execution.dask and count > 1 else 0)
    ]
    return replace(validation.measure_accuracy, local=job.gate.metric.is_custom)(
        lineage,
        emitted=emitted,
        reference=reference,
        runtime=target.runtime,
        metric_source=metric_source(job.gate.metric),
        shards=[wait() for wait in started],
    )
