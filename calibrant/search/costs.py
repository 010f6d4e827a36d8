"""The `costs` step: what each layer takes at each precision, from profiles of whole models."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cache, partial

from pydantic import Field

from calibrant.data.dataset import TIMED_ROWS, Dataset
from calibrant.graph.parts import is_joined, open_in_runtime
from calibrant.quant.calibrate.statistics import Statistics, variable_sizes
from calibrant.quant.emit.step import quantized_graph
from calibrant.quant.plan.region import Region, integer_region
from calibrant.quant.spec.encoding import Encoding
from calibrant.quant.spec.fit import Fitted
from calibrant.quant.spec.plan import Layer, Plan
from calibrant.quant.spec.precision import BLOCKS8, DYNAMIC, FLOAT, STATIC, WEIGHTS, Precisions
from calibrant.records import Ref
from calibrant.runtime.contention import machine_is_busy
from calibrant.runtime.protocol import Session
from calibrant.search.eligibility import top_precisions
from calibrant.search.profiling import Times, profile_in_openvino, profile_layers
from calibrant.store.documents import Document
from calibrant.store.graphs import get_graph
from calibrant.store.objects import Store
from calibrant.targets.table import Target

# In units of QuantizeLinear's time for an element: an element-wise operator, and finding a token's extreme.
OPERATOR, REDUCTION = 1.3, 1.1
# Around a Conv, the layout changes twice too.
RELAYOUT = 2.5
# A batch of this many multiplications keeps every kernel busy. More rows only scale each layer's time.
ENOUGH_MULTIPLIES = 2e10


class Costs(Document):
    """In seconds if `timed`, else in multiplications."""

    timed: bool
    floats: dict[str, float]
    integers: dict[str, float]
    blocks: dict[str, float] = Field(default_factory=dict)
    conversions: dict[int, float]
    """To take a variable to 8 bits, or back."""
    dynamic: dict[int, float]
    """To take it to 8 bits with a scale for each token, and to apply those to its readers' results."""
    rest: float
    token: Costs | None = None
    """For a generative model, those of one token. The others are then those of a prompt."""
    busy: bool = False
    """Whether they were profiled on a busy machine."""

    def total(self, precisions: Precisions, region: Region, dynamic: set[int]) -> float:
        tables = {STATIC: self.integers, DYNAMIC: self.integers, BLOCKS8: self.blocks or self.integers}
        layers = sum(tables.get(precisions[name], self.floats)[name] for name in self.floats)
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
    # In OpenVINO only networks of Convs are profiled. Elsewhere, a count of multiplications says nearly as much.
    in_openvino = target.runtime.startswith("openvino") and not Dataset(store, rows).source.outputs
    in_openvino &= any(layer.kind == "conv" for layer in kernels) and not is_joined(get_graph(store, graph))
    if not (in_openvino or target.style.names_kernels) or not kernels:
        return counted_costs(planned, seen).put(store)
    dataset, enough = Dataset(store, rows), math.ceil(ENOUGH_MULTIPLIES / (seen.row_multiplies + 1))
    if not dataset.source.outputs and enough < (batch_size or TIMED_ROWS):
        batch_size = enough
    workloads = dataset.workloads(lazily(store, graph), batch_size)
    # ONNX Runtime expands INT8 weights as it loads them, so a model's own are as fast, and load much sooner.
    floats = top_precisions(planned, fitted, WEIGHTS)
    plans = [floats if in_openvino else floats | {layer.name: FLOAT for layer in kernels}, static]
    plans += [top_precisions(planned, fitted, BLOCKS8)] * bool(fitted.blocks)
    profile = profile_in_openvino if in_openvino else profile_layers

    def profiled(threads: int) -> list[list[Times]]:
        models = (quantized_graph(store, graph, planned, fitted, precisions, target) for precisions in plans)
        return [profile(store, model, workloads, threads) for model in models]

    # On a busy machine one profile may get more cores than the next. With one thread each, they stay comparable.
    profiles = [] if machine_is_busy() else profiled(threads)
    if busy := not profiles or machine_is_busy():
        profiles = profiled(1)
    region = integer_region(planned, static, fitted.encodings, chains=target.integer_chains)
    table = _Table(planned, fitted, seen, kernels, region, variable_sizes(store, planned, seen))
    first, *token = (table.costs(*times) for times in zip(*profiles, strict=True))
    return first.model_copy(update={"token": next(iter(token), None), "busy": busy}).put(store)


@dataclass(frozen=True)
class _Table:
    plan: Plan
    fitted: Fitted
    seen: Statistics
    kernels: list[Layer]
    region: Region
    sizes: list[float]
    """The elements of each variable."""

    def costs(self, slow: Times, fast: Times, block_wise: Times | None = None) -> Costs:
        """Of one workload, from its profiles in float, in integers and in blocks."""
        idle = {layer.name for layer in self.kernels if not fast.layers.get(layer.name)}
        unused = {index for layer in self.kernels if layer.name in idle for index in (layer.reads, layer.writes)}
        sizes = [size * (index not in unused) for index, size in enumerate(self.sizes)]
        per_element = fast.quantizing / (sum(sizes[index] for index in self.region.entries) or 1)
        conversions, dynamic = (
            {
                index: per_element * sizes[index] * _passes(self.plan, index, encoding)
                for index, encoding in each.items()
            }
            for each in (self.fitted.encodings, self.fitted.dynamic)
        )
        rest = self._outside_layers(slow)
        converting = sum(conversions[index] for index in (*self.region.entries, *self.region.exits))
        blocks = {}
        if block_wise:
            dense = [layer for layer in self.kernels if (layer.weight, BLOCKS8) in self.fitted.weights]
            extra = max(self._outside_layers(block_wise) - rest, 0) if dense == self.kernels else 0
            blocks = self._by_layer(block_wise, dense, idle, extra, stacked=True)
        return Costs(
            timed=True,
            floats=self._by_layer(slow, self.kernels, idle, 0),
            integers=self._by_layer(fast, self.kernels, idle, self._outside_layers(fast) - rest - converting),
            blocks=blocks,
            conversions={index: _coarse(seconds) for index, seconds in conversions.items()},
            dynamic={index: _coarse(seconds) for index, seconds in dynamic.items()},
            rest=_coarse(max(rest, 1e-6)),
        )

    def _outside_layers(self, times: Times) -> float:
        return times.total - sum(times.layers.get(layer.name, 0) for layer in self.kernels)

    def _by_layer(
        self, times: Times, layers: list[Layer], idle: set[str], extra: float, *, stacked: bool = False
    ) -> dict[str, float]:
        """`extra` is what their precision adds or saves outside them, as in QLinearAdd. They share it."""
        # Layers that do the same work get the best time among them, which takes out most of the noise.
        twins, siblings = defaultdict(list), Counter(layer.reads for layer in layers if stacked)
        for layer in layers:
            work = layer.shape, layer.window, self.seen.multiplies[layer.name], siblings[layer.reads]
            twins[work, layer.name in idle].append(layer.name)
        best = {name: min(times.layers.get(twin, 0) for twin in names) for names in twins.values() for name in names}
        spread = max(1 + extra / (sum(best.values()) or 1), 0.5)
        return {name: _coarse(seconds * spread) for name, seconds in best.items()}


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
