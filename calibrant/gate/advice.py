"""What to try after a failed gate."""

import shlex
from collections.abc import Iterator, Sequence
from json import dumps

from calibrant.gate.accuracy import Accuracy
from calibrant.gate.coverage import Coverage
from calibrant.gate.depth import Depth
from calibrant.quant.spec.precision import WEIGHTS

LAYERS_NAMED = 5
# A layer with a smaller share than this of the worst one's noise is not worth its float weights.
LEAST_BLAME = 0.1
INACCURATE = frozenset(
    {"kl", "sigmoid_kl", "sqnr", "worst_rows", "ruined_row", "agreement", "finite", "shape", "metric"}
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


def advise(failed: set[str], at_fault: Sequence[str], accuracy: Accuracy, coverage: Coverage) -> Iterator[str]:
    if at_fault:
        setting = shlex.quote(f"layers.exclude={dumps(list(at_fault), ensure_ascii=False)}")
        yield f"Keep the layers that add the most error in float, beside any that you exclude already: --set {setting}"
    if failed & INACCURATE and any(layer.precision.is_integer for layer in coverage.layers):
        yield "Calibrate on more rows that are like the gate's, or keep the compute in float with --precision weights."
    if failed & {"worst_rows", "ruined_row", "finite"}:
        yield "Look at the rows that changed most: inputs unlike the calibration data get clipped."
    unstable = {layout.name for layout in accuracy.layouts if layout.kind != "ignore" and layout.data_dependent} | {
        deviation.output for deviation in accuracy.deviations if deviation.kind == "exact" and "agreement" in failed
    }
    if unstable and failed & INACCURATE:
        yield (
            f"A near tie can change {', '.join(sorted(unstable))} at no cost to the task. If so, set it to `ignore` in "
            "gate.outputs.kinds and judge the model by its other outputs and a --metric of your own."
        )
    if "int8_share" in failed:
        kept = [layer for layer in coverage.layers if not layer.precision.is_quantized]
        for layer in sorted(kept, key=lambda layer: -layer.weights)[:3]:
            yield f"{layer.name} keeps {layer.weights:,} weights in float: {layer.reason.rstrip('.')}."
        yield "To accept a model with more float weights, lower gate.min_int8_share."
    if "speed" in failed:
        yield (
            "Set gate.timing.batch_size and gate.timing.threads to what you serve, and run on a quiet machine. "
            "If only size matters, use --precision weights, whose speed is not gated."
        )
