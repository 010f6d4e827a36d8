"""Which precisions each layer can take, and why not the others."""

from calibrant.graph.partition import partition
from calibrant.quant.spec.fit import Fitted
from calibrant.quant.spec.plan import Layer, Plan
from calibrant.quant.spec.precision import BLOCKS4, BLOCKS8, DYNAMIC, FLOAT, STATIC, WEIGHTS, Precision, Precisions


def top_precisions(plan: Plan, fitted: Fitted, wanted: Precision) -> Precisions:
    return {
        layer.name: FLOAT if layer.excluded else WEIGHTS if obstacle(layer, fitted, wanted) else wanted
        for layer in plan.layers
    }


def fastest_precisions(plan: Plan, fitted: Fitted) -> Precisions:
    """`static`, but block-wise where the data reached no layer of a unit, as that needs no ranges."""
    top, blocks = (top_precisions(plan, fitted, each) for each in (STATIC, BLOCKS8))
    idle = (unit for unit in dense_units(plan) if all(top[name] == WEIGHTS for name in unit))
    return top | {name: blocks[name] for unit in idle for name in unit}


def dense_units(plan: Plan) -> list[list[str]]:
    """Layers that share an input or a weight. Each of those is held in one way, so they have one integer precision."""
    dense = [layer for layer in plan.layers if layer.kind == "dense" and layer.reads is not None]
    firsts: dict[int | str, str] = {}
    ties = [(firsts.setdefault(key, each.name), each.name) for each in dense for key in (each.source, each.weight)]
    return partition((), ties)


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
        return "" if (layer.weight, wanted) in fitted.weights else NO_BLOCKS
    if (layer.name, wanted) not in fitted.corrections:
        return UNREACHED
    return ""


NO_BLOCKS = "only a dense layer of 32 inputs or more has blocks, and only for ONNX Runtime's CPU kernels"
UNREACHED = "the calibration data never reached it, so its input has no scale"
