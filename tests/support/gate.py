"""Small models and datasets for tests of the gate."""

import numpy as np
import onnx
import onnx_ir as ir
from support.datasets import store_dataset

from calibrant.config.gate import GateOptions
from calibrant.evaluate.error_budget import fidelity_checks
from calibrant.evaluate.fidelity import measure_fidelity
from calibrant.evaluate.reference import Reference, reference_outputs
from calibrant.gate.accuracy import Accuracy, measure_accuracy
from calibrant.runtime.protocol import open_model
from calibrant.store.graphs import put_graph


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def put_text(store, text, **weights):
    proto = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {text}')
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return put_graph(store, ir.from_proto(proto))


class Trial:
    """A source model and its reference, to try damaged copies against."""

    def __init__(self, store, text, columns, weights=None, reading=None, **settings):
        self.store, self.text, self.weights = store, text, weights or {}
        self.options = GateOptions(**settings)
        self.source = put_text(store, text, **self.weights)
        self.rows = store_dataset(store, self.source, columns, **reading or {})
        self.reference = reference_outputs(
            store, source=self.source, rows=self.rows, outputs=self.options.outputs, metric=self.options.metric
        )
        self.stored = Reference.get(store, self.reference)
        self.layout = self.stored.layouts[0]
        self.run = open_model(store.path(self.source), "onnxruntime")

    def fidelity(self, damage=lambda output, feeds: output, limit=None):
        """Of a model whose first output is the source's after `damage`."""

        def run(feeds):
            first, *others = self.run(feeds)
            return [np.asarray(damage(first.copy(), feeds)), *others]

        return measure_fidelity(self.store, self.reference, run, self.options, limit=limit)

    def failures(self, damage):
        found = (fidelity_checks(deviation, self.options) for deviation in self.fidelity(damage).deviations)
        return {check.name for checks in found for check, _ in checks if not check.passed}

    def with_weights(self, **weights):
        return put_text(self.store, self.text, **self.weights | weights)

    def accuracy(self, **weights):
        """Of the source model with other weights."""
        emitted = self.with_weights(**weights)
        ref = measure_accuracy(self.store, emitted=emitted, reference=self.reference, runtime="onnxruntime")
        return Accuracy.get(self.store, ref)
