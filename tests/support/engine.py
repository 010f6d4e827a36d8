"""The engine's steps from a model in memory to an INT8 file, without Prefect."""

from collections import Counter
from functools import cached_property

import numpy as np
import onnx
from support.datasets import store_dataset
from support.graphs import after_passes, load, model_of, operators, outputs_of

from calibrant.config.quantization import CalibrationOptions, FitOptions, LayerOptions
from calibrant.gate.coverage import Coverage, measure_coverage
from calibrant.modelio.export import write_model
from calibrant.quant.calibrate.statistics import merge_statistics
from calibrant.quant.calibrate.step import collect_statistics
from calibrant.quant.emit.step import emit
from calibrant.quant.fit.step import fit_layers
from calibrant.quant.plan.step import plan_layers
from calibrant.quant.spec.choice import Choice
from calibrant.quant.spec.fit import Fitted
from calibrant.quant.spec.plan import Plan
from calibrant.quant.spec.precision import Precision
from calibrant.runtime.ort import optimized_graph
from calibrant.runtime.protocol import open_model
from calibrant.search.eligibility import top_precisions
from calibrant.store.graphs import get_graph
from calibrant.targets.table import load_target


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def uneven(*shape, axis=-1, seed=0):
    """Channels of very different sizes and centres, which call for factors and shifts."""
    sizes = np.geomspace(0.05, 5, shape[axis], dtype=np.float32).reshape(-1, *[1] * (len(shape[axis:]) - 1))
    return (normal(*shape, seed=seed) + 8 * np.sign(normal(*sizes.shape, seed=99))) * sizes


def graph_of(shape, body, rank=None, inputs="", **settings):
    """A model from `x`, whose rows have that shape, to `y`. The settings are those of `model_of`."""
    sizes, unknown = ", ".join(map(str, ("n", *shape))), ", ".join("?" * (rank or len(shape) + 1))
    return model_of(f"g (float[{sizes}] x{inputs}) => (float[{unknown}] y) {{ {body} }}", **settings)


def decibels(actual, expected):
    signal = np.float64(expected)
    assert np.shape(actual) == signal.shape
    return 10 * np.log10((np.sum(signal**2) + 1e-20) / (np.sum((actual - signal) ** 2) + 1e-30))


class Engine:
    """Each step runs when its result is first asked for. `data` is arrays by input name, or those of `x` alone."""

    def __init__(self, store, model, data, *, target="ort-cpu", precision="auto", exclude=(), skip=(), **fitting):
        self.store, self.model, self.target, self.precision = store, model, load_target(target), precision
        self.data, self.options = data if isinstance(data, dict) else {"x": data}, FitOptions(**fitting)
        self.source = load(store, model)
        self.graph = after_passes(store, self.source, skip=(*skip, *self.target.skips_passes))
        self.plan = plan_layers(store, graph=self.graph, options=LayerOptions(exclude=exclude))
        self.planned = Plan.get(store, self.plan)

    def calibrate(self, data=None, shards=1, **options):
        rows = store_dataset(self.store, self.graph, data or self.data)
        settings = {"graph": self.graph, "plan": self.plan, "rows": rows, "options": CalibrationOptions(**options)}
        parts = [collect_statistics(self.store, shard=(index, shards), **settings) for index in range(shards)]
        return merge_statistics(self.store, shards=parts)

    def fit_to(self, statistics, **changes):
        settings = {
            "target": self.target,
            "precision": self.precision,
            "options": self.options.model_copy(update=changes),
        }
        return fit_layers(self.store, graph=self.graph, plan=self.plan, statistics=statistics, **settings)

    @cached_property
    def statistics(self):
        return self.calibrate()

    @cached_property
    def fit(self):
        return self.fit_to(self.statistics)

    @cached_property
    def fitted(self):
        return Fitted.get(self.store, self.fit)

    def index(self, value):
        return [variable.value for variable in self.planned.variables].index(value)

    def encoding(self, value):
        return self.fitted.encodings[self.index(value)]

    def emit(self, wanted="static", **by_weight):
        """Each layer at the wanted precision if it can take it, but for those of the named weights."""
        top = top_precisions(self.planned, self.fitted, Precision(wanted))
        return self.emit_precisions(
            {each.name: by_weight.get(each.weight, top[each.name]) for each in self.planned.layers}
        )

    def emit_precisions(self, precisions):
        return Emitted(self, Choice(precisions=precisions, reasons={}, sensitivity={}, trials=()).put(self.store))


class Emitted:
    """The file that a user would get, checked to be valid and to have the source's inputs and outputs."""

    def __init__(self, engine, choice):
        self.engine, self.store, self.choice = engine, engine.store, choice
        steps = {"graph": engine.graph, "plan": engine.plan, "fit": engine.fit, "choice": choice}
        self.ref = emit(self.store, target=engine.target, **steps)
        [self.file] = write_model(self.store, self.ref, self.store.scratch_path(".onnx"))
        self.proto = onnx.load(self.file)
        onnx.checker.check_model(self.proto, full_check=True)
        for side in ("input", "output"):
            for new, old in zip(*(getattr(each.graph, side) for each in (self.proto, engine.model)), strict=True):
                assert (new.name, new.type) == (old.name, old.type)

    @cached_property
    def run(self):
        return open_model(self.file, self.engine.target.runtime, 1)

    @cached_property
    def model(self):
        return get_graph(self.store, self.ref)

    @cached_property
    def kernels(self):
        """How often each operator occurs in the graph that ONNX Runtime runs."""
        return operators(optimized_graph(self.store, self.ref))

    @cached_property
    def coverage(self):
        engine = self.engine
        steps = {"emitted": self.ref, "plan": engine.plan, "choice": self.choice, "statistics": engine.statistics}
        return Coverage.get(
            self.store, measure_coverage(self.store, source=engine.graph, target=engine.target, **steps)
        )

    def stored(self, shape):
        """How many constants of each element type have these sizes, in any order."""
        tensors = (each.const_value for graph in self.model.graphs() for each in graph.initializers.values())
        return Counter(each.dtype.name for each in tensors if sorted(each.shape.numpy()) == sorted(shape))

    def sqnr(self, feeds=None):
        """Of the worst output against the source, by default on the calibration data."""
        feeds = feeds or self.engine.data
        return min(map(decibels, self.run(feeds), outputs_of(self.engine.model, feeds), strict=True))

    def agreement(self, feeds=None):
        """The same against this file run with no optimization."""
        feeds = feeds or self.engine.data
        return min(map(decibels, self.run(feeds), outputs_of(self.file, feeds), strict=True))
