"""What to try after a failed gate."""

import math
import shlex
from collections.abc import Iterator, Sequence
from json import dumps

from calibrant.config.gate import GateOptions
from calibrant.evaluate.error_budget import fidelity_checks
from calibrant.evaluate.outputs import CLASS_SCORES
from calibrant.gate.accuracy import Accuracy
from calibrant.gate.coverage import Coverage
from calibrant.gate.depth import Depth
from calibrant.quant.spec.precision import WEIGHTS

LAYERS_NAMED = 5
ROOM = 1.1
LIMITS = {"sqnr": "min_sqnr_db", "agreement": "min_agreement", "detections": "min_detection_agreement"}
# A layer with a smaller share than this of the worst one's noise is not worth its float weights.
LEAST_BLAME = 0.1
INACCURATE = frozenset(
    {"kl", "sigmoid_kl", "sqnr", "worst_rows", "ruined_row", "agreement", "detections", "finite", "shape", "metric"}
)


def layers_at_fault(coverage: Coverage, depth: Depth) -> tuple[str, ...]:
    """The quantized layers that the outputs feel most, by names that `layers.exclude` accepts."""
    quantized = [layer for layer in coverage.layers if layer.precision.is_quantized]
    has_integers = any(layer.precision.is_integer for layer in quantized)
    # A sensitivity is that of a layer's lowest precision, so it overstates one that the search has already raised.
    lowest = (layer for layer in quantized if not (has_integers and layer.precision == WEIGHTS and layer.multiplies))
    blame = {layer.name: layer.sensitivity for layer in lowest if layer.sensitivity} or _added_noise(depth)
    ranked = sorted((layer for layer in quantized if layer.name in blame), key=lambda layer: -blame[layer.name])
    worst = [layer for layer in ranked if blame[layer.name] >= LEAST_BLAME * blame[ranked[0].name]]
    return tuple(dict.fromkeys((*layer.origins, layer.name)[0] for layer in worst))[:LAYERS_NAMED]


def _added_noise(depth: Depth) -> dict[str, float]:
    """Where the search measured no sensitivities: how much noisier each layer's output is than the one before."""
    noises = [10 ** (-level / 10) for level in depth.sqnr_db.values()]
    steps = zip(depth.sqnr_db, noises, [0, *noises], strict=False)
    return {name: noise - before for name, noise, before in steps if noise > before}


def advise(
    failed: set[str],
    at_fault: Sequence[str],
    accuracy: Accuracy,
    coverage: Coverage,
    options: GateOptions,
    runtime: str,
) -> Iterator[str]:
    """A file that Calibrant did not plan has no layers."""
    if failed & INACCURATE and runtime == "openvino":
        yield "On some CPUs OpenVINO runs float layers in 16 bits. To rule that out, use --target openvino-fp32."
    if failed & INACCURATE and any(layer.precision.bits == 4 for layer in coverage.layers):
        yield _for_four_bits(accuracy, options)
    elif failed & INACCURATE:
        yield from _for_accuracy(failed, at_fault, accuracy, coverage, options)
    if "int8_share" in failed:
        kept = [layer for layer in coverage.layers if not layer.precision.is_quantized]
        for layer in sorted(kept, key=lambda layer: -layer.weights)[:3]:
            yield f"{layer.name} keeps {layer.weights:,} weights in float: {layer.reason.rstrip('.')}."
        yield "To accept a model with more float weights, lower gate.min_int8_share."
    if "size" in failed:
        yield "Raise --max-size, or let `calibrant run --max-size` make the most accurate model that fits."
    if "speed" in failed:
        yield (
            "Set gate.timing.batch_size and gate.timing.threads to what you serve, and run on a quiet machine. "
            "If only size matters, --set gate.min_speedup=0 accepts any speed."
        )


def _for_four_bits(accuracy: Accuracy, options: GateOptions) -> str:
    """The limits that this model would meet, with a little room."""
    limits: dict[str, float] = {}
    for deviation in accuracy.deviations:
        for check, share in fidelity_checks(deviation, options):
            if not check.passed and math.isfinite(share):
                by_kind = "max_kl" if deviation.kind in CLASS_SCORES else LIMITS.get(check.name, "min_worst_sqnr_db")
                limits[by_kind] = max(limits.get(by_kind, 0), ROOM * share)
    settings = {name: _loosened(name, getattr(options, name), times) for name, times in limits.items()}
    if accuracy.metric and accuracy.metric.loses_more_than(options.max_metric_loss):
        settings["max_metric_loss"] = ROOM * accuracy.metric.loss
    accepting = " ".join(f"--set gate.{name}={limit:.3g}" for name, limit in settings.items())
    return "This is the most accurate model that fits. Raise --max-size" + (
        f", or accept its error: {accepting}" if accepting else "."
    )


def _loosened(name: str, limit: float, times: float) -> float:
    if name.endswith("agreement"):
        return max(1 - (1 - limit) * times, 0)
    return limit * times if name == "max_kl" else limit - 10 * math.log10(times)


def _for_accuracy(
    failed: set[str], at_fault: Sequence[str], accuracy: Accuracy, coverage: Coverage, options: GateOptions
) -> Iterator[str]:
    if exclusion := _exclusion(at_fault, coverage, options):
        yield f"Keep the layers that add the most error in float, beside any that you exclude already: {exclusion}"
    if not coverage.layers:
        yield "Quantize the model with `calibrant run`, which searches for a plan that passes."
    elif any(layer.precision.is_integer for layer in coverage.layers):
        yield "Calibrate on more rows that are like the gate's, or keep the compute in float with --precision weights."
    elif not exclusion:
        yield "Rounding the weights alone is too much for this model. Serve it in FP32, or allow more error in `gate`."
    if failed & {"worst_rows", "ruined_row", "finite"}:
        yield "Look at the rows that changed most: inputs unlike the calibration data get clipped."
    if "sigmoid_kl" in failed and "kl" not in failed:
        names = (layout.name for layout in accuracy.layouts if layout.may_be_sigmoid)
        settings = " ".join(f"--set {shlex.quote(f'gate.outputs.kinds.{name}=scores')}" for name in names)
        yield f"If you read the logits only through a softmax, say so: {settings}"
    judged = [layout for layout in accuracy.layouts if layout.kind not in ("ignore", "detections")]
    unstable = [each.name for each in judged if each.data_dependent or (each.kind == "exact" and "agreement" in failed)]
    if unstable:
        cure = "set it to `ignore` in gate.outputs.kinds and judge the model by its other outputs and a --metric"
        if len(unstable) == sum(layout.kind != "ignore" for layout in accuracy.layouts):
            cure = "export the model with the scores that it is chosen from, and judge it by those"
        yield f"A near tie can change {', '.join(sorted(unstable))} at no cost to the task. If so, {cure}."


def _exclusion(at_fault: Sequence[str], coverage: Coverage, options: GateOptions) -> str:
    """Settings that keep as many of these layers in float as leaves something to quantize."""
    quantized = [layer for layer in coverage.layers if layer.precision.is_quantized]
    for count in range(len(at_fault), 0, -1):
        names = list(at_fault[:count])
        if left := sum(layer.weights for layer in quantized if set(names).isdisjoint((*layer.origins, layer.name))):
            settings = [f"layers.exclude={dumps(names, ensure_ascii=False)}"]
            share = coverage.int8_weight_share * left / sum(layer.weights for layer in quantized)
            if share < options.min_int8_share:
                settings.append(f"gate.min_int8_share={math.floor(100 * share) / 100}")
            return " ".join(f"--set {shlex.quote(setting)}" for setting in settings)
    return ""
