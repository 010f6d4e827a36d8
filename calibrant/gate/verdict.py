"""The gate's decision on a measured model."""

import math
from collections.abc import Iterator

from calibrant.config.gate import GateOptions
from calibrant.config.size import MaxSize, bytes_allowed
from calibrant.data.generation.loop import STEP_LOGITS
from calibrant.evaluate.accumulator import decibels
from calibrant.evaluate.error_budget import fidelity_checks
from calibrant.evaluate.fidelity import fidelity_of
from calibrant.evaluate.metrics.scorer import MetricResult
from calibrant.evaluate.outputs import CLASS_SCORES
from calibrant.gate.accuracy import Accuracy
from calibrant.gate.advice import INACCURATE, advise, layers_at_fault
from calibrant.gate.coverage import Coverage
from calibrant.gate.depth import Depth
from calibrant.gate.in_use import InUse, in_use_check
from calibrant.gate.speed import Timing
from calibrant.modelio.export import model_bytes
from calibrant.records import Ref
from calibrant.results import Check, deciding
from calibrant.runtime.timing import Speed
from calibrant.store.documents import Document
from calibrant.store.objects import Store

LARGEST_METRIC = 1e30
ROUGH_NOISE = 0.5
NO_SPEED_UP = "no speed-up was shown"
PHASES = {"prompt": "reading a prompt: ", "token": "generating a token: "}


class Verdict(Document):
    passed: bool
    checks: tuple[Check, ...]
    metrics: dict[str, float]
    """Finite figures, under names that are the same for every model."""
    metric: MetricResult | None
    changed_rows: tuple[int, ...]
    """The rows that changed most, worst first."""
    changed_places: tuple[str, ...]
    """The same rows as the user finds them, such as "dev.tsv line 12"."""
    layers_at_fault: tuple[str, ...]
    """After an accuracy failure, the quantized layers that the outputs feel most, by their source names."""
    advice: tuple[str, ...]
    notes: tuple[str, ...]
    accuracy: Ref
    timing: Ref
    budget_share: float | None = None
    """The outputs' worst error over the error allowed."""

    @property
    def failures(self) -> list[str]:
        return [check.message for check in deciding(self.checks) if check.is_failure]

    @property
    def refusal(self) -> str:
        return f"The gate failed: {'; '.join(self.failures)}."


def judge(
    store: Store,
    *,
    source: Ref,
    emitted: Ref,
    accuracy: Ref,
    depth: Ref | None,
    timing: Ref,
    coverage: Ref,
    options: GateOptions,
    in_use: Ref | None = None,
    max_size: MaxSize | None = None,
) -> Ref:
    measured, timed, covered = Accuracy.get(store, accuracy), Timing.get(store, timing), Coverage.get(store, coverage)
    used = [in_use_check(InUse.get(store, in_use), measured.deviations, options)] if in_use else []
    checks = [*accuracy_checks(measured, options), *used, _share_check(covered, options), *_speed_checks(timed)]
    sizes = model_bytes(store, source), model_bytes(store, emitted)
    if max_size is not None:
        checks.append(_size_check(*sizes, max_size))
    failed = {check.name for check in checks if check.is_failure}
    at_fault = layers_at_fault(covered, Depth.get(store, depth)) if depth and failed & INACCURATE else ()
    return Verdict(
        passed=not failed,
        checks=tuple(checks),
        metrics={
            name: max(-LARGEST_METRIC, min(value, LARGEST_METRIC))
            for name, value in (*_accuracy_figures(measured), *_cost_figures(timed, covered, *sizes))
            if not math.isnan(value)
        },
        metric=measured.metric,
        changed_rows=measured.changed_rows,
        changed_places=measured.changed_places,
        layers_at_fault=at_fault,
        advice=tuple(advise(failed, at_fault, measured, covered, options, timed.runtime)),
        notes=(*measured.notes, *covered.notes),
        accuracy=accuracy,
        timing=timing,
        budget_share=fidelity_of(measured.deviations, options).budget_share,
    ).put(store)


def accuracy_checks(accuracy: Accuracy, options: GateOptions) -> Iterator[Check]:
    yield from (check for deviation in accuracy.deviations for check, _ in fidelity_checks(deviation, options))
    yield from (_centred_check(name, noise, options) for name, noise in accuracy.centred_noise.items())
    if accuracy.same_outputs is not None:
        yield _generation_check(accuracy)
    if accuracy.metric:
        yield _metric_check(accuracy.metric, options)


def _centred_check(output: str, noise: float, options: GateOptions) -> Check:
    passed = decibels(noise) >= options.min_worst_sqnr_db
    message = f"{output}: SQNR {decibels(noise):.1f} dB without the mean over rows"
    if not passed:
        message += "; the rows differ too little for the plain SQNR to say much, so check a task metric"
    share = noise * 10 ** (options.min_worst_sqnr_db / 10)
    return Check(name="centred_sqnr", passed=passed, gated=False, message=message, budget_share=share)


def _generation_check(accuracy: Accuracy) -> Check:
    tokens = "".join(f"{share:.1%} of generated tokens and " for share in _token_agreement(accuracy))
    message = f"{tokens}{accuracy.same_outputs:.0%} of whole outputs agree with FP32's"
    return Check(name="generation", passed=True, gated=False, message=message)


def _token_agreement(accuracy: Accuracy) -> Iterator[float]:
    """Nothing where the job has the steps' logits judged as something else."""
    steps = (each for each in accuracy.deviations if each.output == STEP_LOGITS and not each.misshapen_rows)
    return (each.agreement for each in steps if each.kind in CLASS_SCORES)


def _metric_check(metric: MetricResult, options: GateOptions) -> Check:
    allowed = options.max_metric_loss
    passed = not metric.loses_more_than(allowed)
    message = (
        f"{metric.name} {metric.other:#.4g} against {metric.base:#.4g} in FP32: a loss of {metric.loss:.2%}, "
        f"{metric.confidence:.0%} interval {metric.loss_low:.2%} to {metric.loss_high:.2%} (at most {allowed:.2%})"
    )
    if passed and metric.loss_high > allowed:
        message += f"; {metric.rows} rows are too few to prove {100 * (1 - allowed):g}% of the FP32 score"
    return Check(name="metric", passed=passed, message=message)


def _share_check(coverage: Coverage, options: GateOptions) -> Check:
    message = f"{coverage.int8_weight_share:.1%} of weights are quantized (at least {options.min_int8_share:.0%})"
    if coverage.integer_multiply_share is not None:
        message += f"; {coverage.integer_multiply_share:.1%} of multiplications are in integers"
    return Check(name="int8_share", passed=coverage.int8_weight_share >= options.min_int8_share, message=message)


def _size_check(before: int, after: int, max_size: MaxSize) -> Check:
    most = bytes_allowed(max_size, before)
    return Check(name="size", passed=after <= most, message=f"the ONNX files take {after:,} bytes (at most {most:,})")


def _speed_checks(timing: Timing) -> Iterator[Check]:
    for phase, speed in timing.phases.items() or [("", timing.speed)]:
        yield _speed_check(timing, speed, PHASES.get(phase, ""))


def _speed_check(timing: Timing, speed: Speed, title: str) -> Check:
    gated = timing.min_speedup > 0
    doubt = f"give or take {speed.noise:.0%}"
    if speed.noise > ROUGH_NOISE:
        doubt = "roughly, as " + ("the times scatter" if 2 * speed.scatter > speed.noise else "a run is so short")
    claim = "" if speed.is_faster else f"{NO_SPEED_UP}: "
    clock = " of CPU time on one thread, as the machine was busy" if speed.busy else ""
    message = (
        f"{title}{claim}{speed.speedup:.2f}x the speed of FP32, {doubt}: "
        f"{speed.other_ms:.3g} ms against {speed.base_ms:.3g} ms{clock} "
        f"({f'at least {timing.min_speedup:g}x' if gated else 'not gated'})"
    )
    caveat = None if speed.is_faster else f"{NO_SPEED_UP} in {title.removesuffix(': ')}" if title else NO_SPEED_UP
    return Check(name="speed", passed=speed.reaches(timing.min_speedup), gated=gated, message=message, caveat=caveat)


def _accuracy_figures(accuracy: Accuracy) -> Iterator[tuple[str, float]]:
    """Each figure is the worst over the outputs and parts that it applies to."""
    compared = [deviation for deviation in accuracy.deviations if not deviation.misshapen_rows]
    yield "gate_rows", accuracy.rows
    if floats := [deviation for deviation in compared if deviation.kind != "exact"]:
        yield "sqnr_db", decibels(max(deviation.noise for deviation in floats))
        yield "worst_rows_sqnr_db", decibels(max(deviation.worst_noise for deviation in floats))
        yield "cosine", min(deviation.cosine for deviation in floats)
    if accuracy.centred_noise:
        yield "centred_sqnr_db", decibels(max(accuracy.centred_noise.values()))
    if scores := [deviation for deviation in compared if deviation.kind in CLASS_SCORES]:
        yield "kl", max(deviation.kl for deviation in scores)
        yield "top1_agreement", min(deviation.agreement for deviation in scores)
    if exact := [deviation for deviation in compared if deviation.kind == "exact"]:
        yield "exact_agreement", min(deviation.agreement for deviation in exact)
    yield from (("detection_agreement", each.agreement) for each in compared if each.kind == "detections")
    if accuracy.same_outputs is not None:
        yield "output_agreement", accuracy.same_outputs
        yield from (("token_agreement", share) for share in _token_agreement(accuracy))
    if metric := accuracy.metric:
        yield from {"metric_fp32": metric.base, "metric_int8": metric.other, "metric_loss": metric.loss}.items()
        yield from {"metric_loss_low": metric.loss_low, "metric_loss_high": metric.loss_high}.items()


def _cost_figures(timing: Timing, coverage: Coverage, before: int, after: int) -> Iterator[tuple[str, float]]:
    for phase, speed in timing.phases.items():
        yield f"{phase}_speedup", speed.speedup
        if tokens := timing.tokens.get(phase):
            yield f"{phase}_rate", 1e3 * tokens / speed.other_ms
    yield from {
        "speedup": timing.speed.speedup,
        "speed_noise": timing.speed.noise,
        "latency_fp32_ms": timing.speed.base_ms,
        "latency_int8_ms": timing.speed.other_ms,
        "size_fp32_bytes": before,
        "size_int8_bytes": after,
        "size_ratio": after / before,
        "int8_weight_share": coverage.int8_weight_share,
    }.items()
    if coverage.integer_multiply_share is not None:
        yield "integer_multiply_share", coverage.integer_multiply_share
