"""The highest precision that each layer can take."""

from calibrant.quant.spec.fit import Fitted
from calibrant.quant.spec.plan import Layer, Plan
from calibrant.quant.spec.precision import BLOCKS4, BLOCKS8, DYNAMIC, FLOAT, WEIGHTS, Precision, Precisions


def top_precisions(plan: Plan, fitted: Fitted, wanted: Precision) -> Precisions:
    return {
        layer.name: FLOAT if layer.excluded else WEIGHTS if obstacle(layer, fitted, wanted) else wanted
        for layer in plan.layers
    }


def obstacle(layer: Layer, fitted: Fitted, wanted: Precision) -> str:
    """Why the layer cannot take that precision, or nothing."""
    if layer.excluded:
        return "excluded by the job"
    if wanted == WEIGHTS:
        return ""
    if layer.limit:
        return layer.limit
    if wanted == DYNAMIC and layer.kind == "conv":
        return "a Conv with dynamic scales is slower than one in float"
    if wanted in (BLOCKS8, BLOCKS4):
        return "" if (layer.weight, wanted) in fitted.weights else "only a dense layer of 32 inputs or more has blocks"
    if (layer.name, wanted) not in fitted.corrections:
        return UNREACHED
    return ""


UNREACHED = "the calibration data never reached it, so its input has no scale"
