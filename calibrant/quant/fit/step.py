"""The `fit` step."""

from collections import defaultdict
from functools import partial

from threadpoolctl import threadpool_limits

from calibrant.config.quantization import FitOptions, PrecisionSetting
from calibrant.data.stored import StoredRows
from calibrant.errors import InputError
from calibrant.progress import track
from calibrant.quant.fit.activations import encode_group
from calibrant.quant.fit.context import FitContext
from calibrant.quant.fit.per_block import encode_blocks
from calibrant.quant.fit.weights import fit_weights
from calibrant.quant.plan.scale_groups import ScaleGroup, find_scale_groups
from calibrant.quant.spec.encoding import Encodings
from calibrant.quant.spec.fit import put_fit
from calibrant.quant.spec.plan import Layer
from calibrant.quant.spec.precision import BLOCKS4, BLOCKS8, DYNAMIC, STATIC, TABLE4, WEIGHTS, Precision
from calibrant.records import Ref
from calibrant.runtime.workers import in_parallel
from calibrant.store.objects import Store
from calibrant.targets.table import Target


def fit_layers(
    store: Store,
    *,
    graph: Ref,
    plan: Ref,
    statistics: Ref,
    target: Target,
    precision: PrecisionSetting,
    options: FitOptions,
    rows: Ref | None = None,
    four_bits: bool = False,
) -> Ref:
    """With `four_bits`, it fits what a limit on size chooses among, in place of what is fastest.

    `rows` tell whether the model generates.
    """
    if precision not in ("auto", *target.precisions):
        raise InputError(
            f"The target {target.name} has no {precision} precision. It has: {', '.join(target.precisions)}."
        )
    generation = StoredRows.get(store, rows).generation if rows else None
    precisions = _precisions(target, precision, four_bits, bool(generation))
    context = FitContext(store, graph, plan, statistics, target, precisions, options, generation)
    scale_groups = find_scale_groups(context.plan, context.chain_ops)
    batches = _by_input(context)
    encodings: Encodings = {STATIC: {}, DYNAMIC: {}, BLOCKS8: {}, BLOCKS4: {}}
    # With one BLAS thread each, the result does not depend on the number of cores.
    with threadpool_limits(1):
        for found in track(in_parallel(partial(_encode, context), scale_groups), "Choosing ranges", len(scale_groups)):
            for kind, by_variable in found.items():
                encodings[kind] |= by_variable
        fit = partial(fit_weights, context, encodings)
        results = list(track(in_parallel(fit, batches), "Rounding weights", len(batches)))
    weights = [each for rounded, _ in results for each in rounded]
    corrections = [each for _, found in results for each in found]
    return put_fit(store, context.plan, encodings, weights, corrections)


def _precisions(target: Target, setting: PrecisionSetting, four_bits: bool, generates: bool) -> tuple[Precision, ...]:
    if four_bits:
        return (BLOCKS4, BLOCKS8, TABLE4) if BLOCKS8 in target.precisions else (WEIGHTS,)
    if setting != "auto":
        return (Precision(setting),)
    # Float compute is a generative model's last resort, and not worth a rounding of its own.
    return tuple(
        Precision(each)
        for each in target.precisions
        if not (generates and each == WEIGHTS and BLOCKS8 in target.precisions)
    )


def _encode(context: FitContext, group: ScaleGroup) -> Encodings:
    encodings = encode_group(context, group) if {STATIC, DYNAMIC} & {*context.precisions} else {}
    if block_wise := [each for each in (BLOCKS4, BLOCKS8) if each in context.precisions]:
        encodings |= dict.fromkeys(block_wise, encode_blocks(context, group))
    return encodings


def _by_input(context: FitContext) -> list[list[list[Layer]]]:
    """Each weight's users, in batches that multiply the same samples and so share one covariance."""
    batches = defaultdict(list)
    for weight, layers in context.plan.users().items():
        first, *others = layers
        alone = others or not context.is_reached(first) or first.name in context.statistics.patches
        batches[weight if alone else (first.reads, first.groups)].append(layers)
    return list(batches.values())
