import numpy as np
import onnx
from support.datasets import store_dataset
from support.engine import Engine, normal
from support.graphs import model_of, outputs_of

from calibrant.config.gate import MetricOptions, OutputOptions
from calibrant.evaluate.reference import Reference, reference_outputs
from calibrant.inspection.models import ModelOutline
from calibrant.store.map_types import from_proto, to_proto

PIPELINE = """g (float[n, 32] x) => (seq(map(string, float)) y) {
    scores = MatMul(x, w)   shares = Softmax(scores)
    y = ai.onnx.ml.ZipMap<classlabels_strings=["c", "a", "b"]>(shares)
}"""


def pipeline():
    return model_of(PIPELINE, opset=13, imports=', "ai.onnx.ml": 1', w=(32, 3))


def test_a_map_type_comes_back_and_the_callers_model_is_unchanged():
    model = pipeline()
    assert to_proto(from_proto(model)).graph.output[0].type == pipeline().graph.output[0].type
    assert model == pipeline()


def test_a_zipmap_is_judged_as_class_scores_and_kept(store):
    model = pipeline()
    engine = Engine(store, model, normal(32, 32))
    emitted = engine.emit()
    [want], [got] = (outputs_of(each, engine.data) for each in (model, onnx.load(emitted.file)))
    assert np.allclose(*([[row[name] for name in "abc"] for row in rows] for rows in (want, got)), atol=0.05)
    assert emitted.coverage.int8_weight_share == 1 and ModelOutline(emitted.file).facts().outputs[0].dtype == "sequence"
    rows = store_dataset(store, engine.source, engine.data)
    made = reference_outputs(store, source=engine.source, rows=rows, outputs=OutputOptions(), metric=MetricOptions())
    assert Reference.get(store, made).layouts[0].kind == "probabilities"
