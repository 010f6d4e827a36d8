"""The `costs` step: what each layer takes in float and in integers, from profiles of two whole models."""

import math
from collections import defaultdict
from functools import cache, partial

from calibrant.data.dataset import Dataset
from calibrant.graph.parts import open_in_runtime
from calibrant.quant.calibrate.statistics import Statistics, get_ranges
from calibrant.quant.emit.step import quantized_graph
from calibrant.quant.plan.region import Region, integer_region
from calibrant.quant.spec.encoding import Encoding
from calibrant.quant.spec.fit import Fitted
from calibrant.quant.spec.plan import Plan
from calibrant.quant.spec.precision import STATIC, WEIGHTS, Precisions
from calibrant.records import Ref
from calibrant.runtime.contention import machine_is_busy
from calibrant.runtime.protocol import Session
from calibrant.search.ladder import top_precisions
from calibrant.search.profiling import profile_layers
from calibrant.store.documents import Document
from calibrant.store.objects import Store
from calibrant.targets.table import Target

# In units of QuantizeLinear's time for an element: an element-wise operator, and finding a token's extreme.
OPERATOR, REDUCTION = 1.3, 1.1
# Around a Conv, the layout changes twice too.
RELAYOUT = 2.5


class Costs(Document):
    """In seconds if `timed`, else in multiplications."""

    timed: bool
    floats: dict[str, float]
    integers: dict[str, float]
    conversions: dict[int, float]
    """To take a variable to 8 bits, or back."""
    dynamic: dict[int, float]
    """To take it to 8 bits with a scale for each token, and to apply those to its readers' results."""
    rest: float
    busy: bool = False
    """Whether they were profiled on a busy machine."""

    def total(self, precisions: Precisions, region: Region, dynamic: set[int]) -> float:
        layers = sum((self.integers if precisions[name].is_integer else self.floats)[name] for name in self.floats)
        converted = (*region.entries, *region.exits)
        converting = sum(self.conversions.get(index, 0) for index in converted)
        return self.rest + layers + converting + sum(self.dynamic.get(index, 0) for index in dynamic)


def counted_costs(plan: Plan, statistics: Statistics) -> Costs:
    """For hardware that cannot be profiled here: an integer multiplication costs half."""
    floats = {layer.name: statistics.multiplies[layer.name] + 1 for layer in plan.layers if layer.reads is not None}
    rest = sum(count for name, count in statistics.multiplies.items() if name not in floats) + 1
    halves = {name: count / 2 for name, count in floats.items()}
    return Costs(timed=False, floats=floats, integers=halves, conversions={}, dynamic={}, rest=rest)


def measure_costs(
    store: Store,
    *,
    graph: Ref,
    plan: Ref,
    statistics: Ref,
    fit: Ref,
    rows: Ref,
    target: Target,
    batch_size: int | None,
    threads: int,
    machine: str,
) -> Ref:
    """`machine` is here for the step's key."""
    planned, seen, fitted = Plan.get(store, plan), Statistics.get(store, statistics), Fitted.get(store, fit)
    static = top_precisions(planned, fitted, STATIC)
    kernels = [layer for layer in planned.layers if static[layer.name] == STATIC]
    if not target.style.names_kernels or not kernels:
        return counted_costs(planned, seen).put(store)
    workloads = Dataset(store, rows).workloads(lazily(store, graph), batch_size)
    feeds = [each for workload in workloads for each in workload.runs]
    slow, fast = (
        profile_layers(store, quantized_graph(store, graph, planned, fitted, precisions, target), feeds, threads)
        for precisions in (top_precisions(planned, fitted, WEIGHTS), static)
    )
    # Layers that do the same work get the best time among them, which takes out most of the noise.
    twins = defaultdict(list)
    for layer in kernels:
        twins[layer.shape, layer.window, seen.multiplies[layer.name]].append(layer.name)
    floats, integers = (
        {name: min(times.layers.get(twin, 0) for twin in names) for names in twins.values() for name in names}
        for times in (slow, fast)
    )
    ranges = get_ranges(store, seen.ranges)
    sizes = [
        float(each.count.sum()) * variable.channels for each, variable in zip(ranges, planned.variables, strict=True)
    ]
    region = integer_region(planned, static, fitted.encodings, chains=target.integer_chains)
    per_element = fast.quantizing / sum(sizes[index] for index in region.entries)
    conversions, dynamic = (
        {index: per_element * sizes[index] * _passes(planned, index, encoding) for index, encoding in each.items()}
        for each in (fitted.encodings, fitted.dynamic)
    )
    rest = slow.total - sum(slow.layers.get(layer.name, 0) for layer in kernels)
    # What integers add or save outside the layers, as in QLinearAdd, is shared among them.
    converting = sum(conversions[index] for index in (*region.entries, *region.exits))
    extra = fast.total - sum(fast.layers.get(layer.name, 0) for layer in kernels) - rest - converting
    spread = max(1 + extra / (sum(integers.values()) or 1), 0.5)
    return Costs(
        timed=True,
        floats={name: _coarse(seconds) for name, seconds in floats.items()},
        integers={name: _coarse(seconds * spread) for name, seconds in integers.items()},
        conversions={index: _coarse(seconds) for index, seconds in conversions.items()},
        dynamic={index: _coarse(seconds) for index, seconds in dynamic.items()},
        rest=_coarse(max(rest, 1e-6)),
        busy=machine_is_busy(),
    ).put(store)


def lazily(store: Store, graph: Ref) -> Session:
    """Only a generative model is run to make the feeds that are timed."""
    opened = cache(partial(open_in_runtime, store, store.path(graph), "onnxruntime"))
    return lambda feeds: opened()(feeds)


def _passes(plan: Plan, index: int, encoding: Encoding) -> float:
    """How many times QuantizeLinear's time the variable's conversion takes."""
    variable = plan.variables[index]
    operators: float = encoding.operators(variable)
    if encoding.sides:
        operators += 2 * sum(each.shape[each.axis] for each in plan.layers if each.reads == index) / variable.channels
    return 1 + OPERATOR * operators + REDUCTION * encoding.sides + RELAYOUT * (variable.axis == 1)


def _coarse(seconds: float) -> float:
    """To the nearest 4%."""
    return 2 ** (round(16 * math.log2(seconds)) / 16) if seconds > 0 else 0.0
