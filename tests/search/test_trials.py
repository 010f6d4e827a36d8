import onnx_ir as ir
from support.datasets import store_dataset
from support.detectors import detector, scenes

from calibrant.config.gate import GateOptions
from calibrant.evaluate.reference import reference_outputs
from calibrant.quant.spec.precision import DYNAMIC, STATIC, WEIGHTS
from calibrant.search.trials import Trials
from calibrant.store.graphs import put_graph
from calibrant.targets.table import load_target

# How far each plan moves the boxes.
SHIFTS = {WEIGHTS: 0.02, DYNAMIC: 0.3, STATIC: 0.8}


def test_a_detector_may_miss_the_search_s_aim_and_still_suffice_for_the_gate(store):
    def put(**changes):
        return put_graph(store, ir.from_proto(detector("v8", **changes)))

    gate, source = GateOptions(min_detection_agreement=0.5), put()
    rows = store_dataset(store, source, {"x": scenes(24)[0]})
    reference = reference_outputs(store, source=source, rows=rows, outputs=gate.outputs, metric=gate.metric)
    trials = Trials(store, lambda plan: put(shift=SHIFTS[plan["all"]]), reference, load_target("ort-cpu"), gate, 0.7, 1)
    plans = [{"all": precision} for precision in SHIFTS]
    assert list(map(trials.accepts, plans)) == [True, False, False]
    assert list(map(trials.suffices, plans)) == [True, True, False]
