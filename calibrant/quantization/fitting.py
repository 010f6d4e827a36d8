"""The `fit` step."""

from collections import defaultdict
from functools import partial

from threadpoolctl import threadpool_limits

from calibrant.config.quantization import FitOptions, Precision
from calibrant.errors import InputError
from calibrant.progress import track
from calibrant.quantization.encoding import Encodings
from calibrant.quantization.families import find_families
from calibrant.quantization.fit import put_fit
from calibrant.quantization.materials import Materials
from calibrant.quantization.plan import Layer
from calibrant.quantization.scaling import encode_family
from calibrant.quantization.weights import fit_weights
from calibrant.runtime.workers import in_parallel
from calibrant.store.store import Ref, Store
from calibrant.targets.table import Target


def fit_layers(
    store: Store, *, graph: Ref, plan: Ref, statistics: Ref, target: Target, precision: Precision, options: FitOptions
) -> Ref:
    if precision not in ("auto", *target.rungs):
        raise InputError(f"The target {target.name} has no {precision} precision. It has: {', '.join(target.rungs)}.")
    materials = Materials(store, graph, plan, statistics, target, precision, options)
    families = [] if precision == "weights" else find_families(materials.plan, materials.links)
    batches = _by_input(materials)
    encodings: Encodings = {"static": {}, "dynamic": {}}
    # With one BLAS thread each, the result does not depend on the number of cores.
    with threadpool_limits(1):
        for found in track(in_parallel(partial(encode_family, materials), families), "Choosing ranges", len(families)):
            for rung, by_variable in found.items():
                encodings[rung] |= by_variable
        fit = partial(fit_weights, materials, encodings)
        results = list(track(in_parallel(fit, batches), "Rounding weights", len(batches)))
    weights = [each for rounded, _ in results for each in rounded]
    effects = [each for _, found in results for each in found]
    return put_fit(store, materials.plan, encodings, weights, effects)


def _by_input(materials: Materials) -> list[list[list[Layer]]]:
    """Each weight's users, in batches that multiply the same samples and so share one covariance."""
    batches = defaultdict(list)
    for weight, layers in materials.plan.users().items():
        first, *others = layers
        alone = others or not materials.is_reached(first) or first.name in materials.statistics.patches
        batches[weight if alone else (first.reads, first.groups)].append(layers)
    return list(batches.values())
