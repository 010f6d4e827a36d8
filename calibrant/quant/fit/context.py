"""What fitting reads: the float weights, the statistics, and what the target and settings allow."""

from collections import defaultdict

from calibrant.arrays import Floats
from calibrant.config.quantization import FitOptions
from calibrant.data.generation.spec import Generation
from calibrant.graph.constants import constant_of
from calibrant.graph.scopes import is_op, values_by_name, walk
from calibrant.quant.calibrate.sampling import SampledValues
from calibrant.quant.calibrate.statistics import Statistics, get_ranges, read_sample
from calibrant.quant.fit.rounding import Bound
from calibrant.quant.plan.region import side_inputs
from calibrant.quant.spec.matrices import is_depthwise
from calibrant.quant.spec.plan import Clamp, Layer, Plan
from calibrant.quant.spec.precision import STATIC, Precision
from calibrant.records import Ref
from calibrant.store.graphs import get_graph
from calibrant.store.objects import Store
from calibrant.targets.table import Target


class FitContext:
    def __init__(
        self,
        store: Store,
        graph: Ref,
        plan: Ref,
        statistics: Ref,
        target: Target,
        precisions: tuple[Precision, ...],
        options: FitOptions,
        generation: Generation | None = None,
    ):
        self.store, self.target, self.options = store, target, options
        self.precisions = precisions
        self.open_ended = bool(generation and not generation.encoder)
        # A model that does not generate gets blocks only for its noisiest few layers, so they are fitted quickly.
        self.blocks_are_a_fallback = not generation and STATIC in precisions
        self.plan, self.statistics = Plan.get(store, plan), Statistics.get(store, statistics)
        self.ranges = get_ranges(store, self.statistics.ranges)
        model = get_graph(store, graph)
        self._values = values_by_name(model)
        self.nodes = {node.name: node for node in walk(model.graph)}
        self.readers: dict[int, list[Layer]] = defaultdict(list)
        for layer in self.plan.layers:
            if layer.reads is not None:
                self.readers[layer.reads].append(layer)
        self.chain_ops = self.plan.chain_ops if target.integer_chains else ()
        self.read_in_8_bits = {*self.readers, *(index for op in self.chain_ops for index in op.inputs)}
        self.skips = {index for op in self.plan.skip_connections for index in op.inputs}
        self.clamps: dict[int, Clamp] = {op.outputs[0]: op.clamp for op in self.chain_ops if op.clamp}
        if target.integer_chains:
            self.clamps |= {
                each.writes: each.clamp for each in self.plan.layers if each.clamp and each.writes is not None
            }
        written = {layer.writes for layer in self.plan.layers if layer.writes is not None}
        self.sides = side_inputs(self.plan, set(self.readers), written) if target.quantizes_early else set()

    def is_wanted(self, variable: int) -> bool:
        """Whether the variable was observed, and this target may hold it in 8 bits."""
        is_held = self.target.integer_chains or bool(self.readers[variable]) or variable in self.sides
        return is_held and variable in self.statistics.variables

    def is_lone_pixel(self, variable: int) -> bool:
        """Whether a row has one pixel of it, as inside squeeze-excite, and a Conv's kernel may quantize it."""
        held = self.plan.variables[variable]
        maker = self._values[held.value].producer()
        is_one = held.axis == 1 and int(self.ranges[variable].count.sum()) <= self.statistics.rows
        return is_one and maker is not None and not is_op(maker, "GlobalAveragePool")

    def is_reached(self, layer: Layer) -> bool:
        """A layer in a branch that was never taken may read a value that was observed outside it."""
        return layer.reads in self.statistics.variables and self.statistics.multiplies[layer.name] > 0

    def sample(self, variable: int, about: int | None = None) -> SampledValues:
        return read_sample(self.store, self.statistics.variables[variable], about)

    def weight(self, layer: Layer) -> Floats:
        weight = constant_of(self._values[layer.weight])
        assert weight is not None
        return weight

    def bound(self, layer: Layer) -> Bound:
        """What keeps the layer's integer kernel from saturating."""
        if not self.target.saturates or is_depthwise(layer):
            return "8-bit"
        # Only ONNX Runtime's own operator is known to pair across kernel positions.
        unknown = layer.kind == "conv" and layer.shape[1] % 2 and not self.target.style.names_kernels
        return "pairs" if self.options.pair_bound and not unknown else "7-bit"
