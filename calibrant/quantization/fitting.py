"""The `fit` step."""

import os
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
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
from calibrant.store.store import Ref, Store
from calibrant.targets.table import Target

# Each worker holds one layer's samples and covariance.
MOST_WORKERS = 4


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
    with threadpool_limits(1), ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_WORKERS)) as pool:
        for found in track(pool.map(partial(encode_family, materials), families), "Choosing ranges", len(families)):
            for rung, by_variable in found.items():
                encodings[rung] |= by_variable
        fit = partial(fit_weights, materials, encodings)
        results = list(track(pool.map(fit, batches), "Rounding weights", len(batches)))
    weights, effects = ([each for result in results for each in result[part]] for part in (0, 1))
    return put_fit(store, materials.plan, encodings, weights, effects)


def _by_input(materials: Materials) -> list[list[list[Layer]]]:
    """Each weight's users, in batches that multiply the same samples and so share one covariance."""
    batches = defaultdict(list)
    for weight, layers in materials.plan.users().items():
        first, *others = layers
        alone = others or first.reads is None or first.name in materials.statistics.patches
        batches[weight if alone else (first.reads, first.groups)].append(layers)
    return list(batches.values())
