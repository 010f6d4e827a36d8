"""What to try after a failed gate."""

import shlex
from collections.abc import Iterator, Sequence
from json import dumps

from calibrant.quantization.coverage import Coverage
from calibrant.validate.accuracy import Accuracy

LAYERS_NAMED = 5
INACCURATE = frozenset({"kl", "sqnr", "worst_rows", "agreement", "finite", "shape", "metric"})


def layers_at_fault(coverage: Coverage) -> tuple[str, ...]:
    """The quantized layers that the outputs feel most, by names that `layers.exclude` accepts."""
    felt = [layer for layer in coverage.layers if layer.precision != "float" and layer.sensitivity]
    felt.sort(key=lambda layer: -(layer.sensitivity or 0))
    return tuple(dict.fromkeys((*layer.origins, layer.name)[0] for layer in felt))[:LAYERS_NAMED]


def advise(failed: set[str], at_fault: Sequence[str], accuracy: Accuracy, coverage: Coverage) -> Iterator[str]:
    if at_fault:
        setting = shlex.quote(f"layers.exclude={dumps(list(at_fault), ensure_ascii=False)}")
        yield f"The outputs are most sensitive to {', '.join(at_fault)}. Keep them in float with --set {setting}."
    if failed & INACCURATE and any(layer.precision in ("static", "dynamic") for layer in coverage.layers):
        yield "Calibrate on more rows that are like the gate's, or keep the compute in float with --precision weights."
    if failed & {"worst_rows", "finite"}:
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
        kept = [layer for layer in coverage.layers if layer.precision == "float"]
        for layer in sorted(kept, key=lambda layer: -layer.weights)[:3]:
            yield f"{layer.name} keeps {layer.weights:,} weights in float: {layer.reason.rstrip('.')}."
        yield "To accept a model with more float weights, lower gate.min_int8_share."
    if "speed" in failed:
        yield (
            "Set gate.timing.batch_size and gate.timing.threads to what you serve, and run on a quiet machine. "
            "If only size matters, use --precision weights, whose speed is not gated."
        )
