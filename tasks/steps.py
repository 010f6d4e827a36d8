"""Every step that the DAG can call. An attribute's name, with hyphens, is its step's unless the call gives another."""

import math
from collections.abc import Callable
from typing import Any

from calibrant.config.gate import MetricOptions
from calibrant.config.metrics import find_metric
from calibrant.config.quantization import CalibrationOptions, SearchOptions
from calibrant.data.dataset import Dataset
from calibrant.evaluate.metrics.custom import metric_source
from calibrant.evaluate.reference import Reference, reference_outputs
from calibrant.gate.accuracy import measure_accuracy
from calibrant.gate.coverage import measure_coverage, measure_file_coverage
from calibrant.gate.depth import measure_depth
from calibrant.gate.drift import measure_drift
from calibrant.gate.in_use import try_in_use
from calibrant.gate.second_try import safer_search
from calibrant.gate.shards import run_shard
from calibrant.gate.speed import Timing, measure_speed, speed_passed
from calibrant.gate.verdict import judge
from calibrant.graph.memory.buffers import plan_memory
from calibrant.passes.equivalence import check_passes
from calibrant.passes.runner import pass_version, run_pass
from calibrant.quant.calibrate.statistics import merge_statistics
from calibrant.quant.calibrate.step import collect_statistics
from calibrant.quant.emit.step import emit
from calibrant.quant.fit.step import fit_layers
from calibrant.quant.plan.step import plan_layers
from calibrant.quant.spec.choice import Choice
from calibrant.records import Ref
from calibrant.runtime.contention import still_holds
from calibrant.runtime.machine import cpu_features, machine
from calibrant.search.costs import Costs, measure_costs
from calibrant.search.sensitivity import measure_sensitivity
from calibrant.search.size_limit import limit_size
from calibrant.search.step import choose_precisions
from calibrant.store.objects import Store
from calibrant.targets.table import Target
from calibrant.tasks.inputs import InputSteps
from calibrant.tasks.lineage import Lineage
from calibrant.tasks.prefect_task import Step
from calibrant.tasks.stages import run_stage


class Steps(InputSteps):
    """A step is a method if it must read the store for its arguments, or runs in shards."""

    def __init__(self, lineage: Lineage) -> None:
        super().__init__(lineage)
        self.machine = machine()
        self.run_pass = Step(lineage, "pass", run_pass, identify=_with_pass_version)
        self.plan = Step(lineage, "plan", plan_layers)
        self.size_limit = Step(lineage, "size-limit", limit_size)
        self.check_passes = Step(lineage, "check-passes", check_passes)
        self.merge_statistics = Step(lineage, "merge-statistics", merge_statistics)
        self.fit = Step(lineage, "fit", fit_layers)
        self.costs = Step(lineage, "costs", measure_costs, lasting=_costs_hold, local=True)
        self.sensitivity = Step(lineage, "sensitivity", measure_sensitivity)
        self.search = Step(lineage, "search", choose_precisions, identify=_on_this_machine, lasting=_choice_holds)
        self.emit = Step(lineage, "emit", emit)
        self.coverage = Step(lineage, "coverage", measure_coverage)
        self.in_use = Step(lineage, "in-use", try_in_use, identify=_on_this_cpu)
        self.file_coverage = Step(lineage, "coverage", measure_file_coverage)
        self.depth = Step(lineage, "depth", measure_depth)
        self.speed = Step(lineage, "speed", measure_speed, lasting=speed_passed, local=True)
        self.verdict = Step(lineage, "verdict", judge)
        self.calibrate_serving = Step(lineage, "calibrate-serving", collect_statistics)
        self.drift = Step(lineage, "drift", measure_drift)

    def stage[Made](self, title: str, work: Callable[[], Made]) -> Made:
        return run_stage(self._lineage, title, work)

    def reference(self, name: str = "reference", /, *, model: str, source: Ref, rows: Ref) -> Callable[[], Ref]:
        """Starts the step, and gives a function that waits for it."""
        gate, metric = self._run.job.gate, self._run.job.gate.metric
        # Only the gate's rows need labels.
        if name != "reference" and find_metric(metric.name)[1].labels and not Dataset(self._run.store, rows).has_labels:
            metric = MetricOptions()
        return Step(self._lineage, name, reference_outputs).start(
            source=source, rows=rows, outputs=gate.outputs, metric=metric, multi_label=self._is_multi_label(model)
        )

    def calibrate(self, *, graph: Ref, plan: Ref, rows: Ref, options: CalibrationOptions) -> list[Ref]:
        count = self._shards(len(Dataset(self._run.store, rows)))
        started = [
            Step(self._lineage, f"calibrate-{index + 1}" if index else "calibrate", collect_statistics).start(
                graph=graph, plan=plan, rows=rows, options=options, shard=(index, count)
            )
            for index in range(count)
        ]
        return [wait() for wait in started]

    def accuracy(self, *, emitted: Ref, reference: Ref, target: Target) -> Ref:
        """On a cluster, many rows are run in shards first. One machine has no need to store their outputs."""
        job, count = self._run.job, self._shards(Reference.get(self._run.store, reference).row_limit)
        started = [
            Step(self._lineage, f"validate-{index + 1}", run_shard).start(
                emitted=emitted, reference=reference, runtime=target.runtime, shard=(index, count)
            )
            for index in range(count if job.execution.dask and count > 1 else 0)
        ]
        return Step(
            self._lineage, "accuracy", measure_accuracy, identify=_on_this_cpu, local=job.gate.metric.is_custom
        )(
            emitted=emitted,
            reference=reference,
            runtime=target.runtime,
            metric_source=metric_source(job.gate.metric),
            shards=[wait() for wait in started],
        )

    def plan_memory(self, name: str, /, *, graph: Ref, timing: Ref) -> Ref:
        return Step(self._lineage, name, plan_memory)(graph=graph, shapes=Timing.get(self._run.store, timing).shapes)

    def safer_search(self, *, choice: Ref, verdict: Ref, options: SearchOptions) -> SearchOptions | None:
        """No step: it only reads their results."""
        if not (found := safer_search(self._run.store, choice=choice, verdict=verdict, options=options)):
            return None
        self._lineage.notes.append(found.note)
        return found.options

    def _shards(self, rows: int) -> int:
        return math.ceil(rows / self._run.job.execution.shard_rows)


def _with_pass_version(arguments: dict[str, Any]) -> dict[str, object]:
    return arguments | {"version": pass_version(arguments["name"])}


def _on_this_cpu(arguments: dict[str, Any]) -> dict[str, object]:
    """Runtimes pick their kernels, and OpenVINO its float type, by the CPU's instructions."""
    return arguments | {"cpu": cpu_features()}


def _on_this_machine(arguments: dict[str, Any]) -> dict[str, object]:
    """With costs, the search may race plans."""
    return arguments | {"machine": machine()} if arguments["costs"] else _on_this_cpu(arguments)


def _costs_hold(store: Store, costs: Ref) -> bool:
    return still_holds(was_busy=Costs.get(store, costs).busy)


def _choice_holds(store: Store, choice: Ref) -> bool:
    return still_holds(was_busy=Choice.get(store, choice).busy)
