"""The highest rung that each layer can take."""

from calibrant.quantization.fit import Fitted
from calibrant.quantization.plan import Layer, Plan, Rung


def top_rungs(plan: Plan, fitted: Fitted, wanted: Rung) -> dict[str, Rung]:
    return {
        layer.name: "float" if layer.excluded else "weights" if obstacle(layer, fitted, wanted) else wanted
        for layer in plan.layers
    }


def obstacle(layer: Layer, fitted: Fitted, wanted: Rung) -> str:
    """Why the layer cannot take that rung, or nothing."""
    if layer.excluded:
        return "excluded by the job"
    if wanted == "weights":
        return ""
    if layer.limit:
        return layer.limit
    if wanted == "dynamic" and layer.kind == "conv":
        return "a Conv with dynamic scales is slower than one in float"
    if (layer.name, wanted) not in fitted.effects:
        return UNREACHED
    return ""


UNREACHED = "the calibration data never reached it, so its input has no scale"
