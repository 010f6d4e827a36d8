import onnx_ir as ir
import pytest
from support.datasets import store_dataset
from support.detectors import detector, write_scenes

from calibrant.config.gate import MetricOptions, OutputOptions
from calibrant.errors import InputError
from calibrant.evaluate.reference import reference_outputs
from calibrant.gate.accuracy import Accuracy, measure_accuracy
from calibrant.store.graphs import put_graph


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes") / "set", 20, labelled=True)


def scoring(store, folder, ending, **changes):
    source = put_graph(store, ir.from_proto(detector(ending, **changes)))
    rows = store_dataset(store, source, folder, metric="map", image={"std": 1, "resample": "nearest"})
    outputs, metric = OutputOptions(), MetricOptions(name="mAP")
    reference = reference_outputs(store, source=source, rows=rows, outputs=outputs, metric=metric)

    def score(**changes):
        emitted = put_graph(store, ir.from_proto(detector(ending, **changes)))
        return Accuracy.get(
            store, measure_accuracy(store, emitted=emitted, reference=reference, runtime="onnxruntime")
        ).metric

    return score


@pytest.mark.parametrize("ending", ["yolox", "detr", "apart"])
def test_boxes_that_move_lose_precision(store, folder, ending):
    score = scoring(store, folder, ending)
    same, moved = score(), score(shift=0.6)
    assert same.base == same.other > 0.75
    assert not same.loses_more_than(0.01)
    assert moved.loss_low <= moved.loss <= moved.loss_high
    assert 0.4 < moved.loss < 0.8
    assert moved.loses_more_than(0.01)


def test_labels_that_fp32_does_not_predict_are_refused(store, folder):
    with pytest.raises(InputError, match=r"mAP is 0\.0.*category_ids"):
        scoring(store, folder, "v8", shift=2)
    with pytest.raises(InputError, match="needs boxes"):
        scoring(store, write_scenes(folder.parent / "plain", 8), "v8")
