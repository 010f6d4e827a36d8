import json

import numpy as np
import pytest
from support.engine import normal
from support.graphs import load, model_of, outputs_of

from calibrant.config.gate import MetricOptions, OutputOptions
from calibrant.config.reading import ReadOptions
from calibrant.data.load import load_data
from calibrant.data.prepare.zipmap import with_zipped_classes
from calibrant.evaluate.reference import reference_outputs
from calibrant.gate.accuracy import Accuracy, measure_accuracy
from calibrant.graph.signature import signature_of
from calibrant.store.graphs import get_graph


@pytest.mark.parametrize(("key", "classes"), [("string", ["c", "a", "B"]), ("int64", [10, 1, 2]), ("int64", [0, 1, 2])])
def test_labels_are_matched_with_a_zipmaps_classes(store, tmp_path, key, classes):
    text = f"""g (float[n, 4] x) => (seq(map({key}, float)) y) {{
        scores = MatMul(x, w)   shares = Softmax(scores)
        y = ai.onnx.ml.ZipMap<classlabels_{key}s={json.dumps(classes)}>(shares)
    }}"""
    model, x = model_of(text, imports=', "ai.onnx.ml": 1', w=(4, 3)), normal(24, 4)
    labels = [max(row, key=row.get) for row in outputs_of(model, {"x": x})[0]]
    np.savetxt(
        path := tmp_path / "rows.csv", np.c_[x.astype(str), labels], "%s", ",", header="a,b,c,d,label", comments=""
    )
    graph = get_graph(store, source := load(store, model))
    options = with_zipped_classes(ReadOptions(), graph)
    rows = load_data(store, str(path), signature=signature_of(graph), options=options, metric="auto")
    reference = reference_outputs(store, source=source, rows=rows, outputs=OutputOptions(), metric=MetricOptions())
    accuracy = measure_accuracy(store, emitted=source, reference=reference, runtime="onnxruntime")
    assert Accuracy.get(store, accuracy).metric.base == 1
