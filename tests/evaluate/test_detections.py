import numpy as np
import onnx_ir as ir
import pytest
from support.datasets import store_dataset
from support.detectors import ENDINGS, detector, scenes

from calibrant.config.gate import GateOptions
from calibrant.errors import InputError
from calibrant.evaluate.error_budget import fidelity_checks
from calibrant.evaluate.fidelity import measure_fidelity
from calibrant.evaluate.reference import Reference, reference_outputs
from calibrant.gate.accuracy import Accuracy, measure_accuracy
from calibrant.gate.in_use import InUse, in_use_check, try_in_use
from calibrant.runtime.protocol import open_model
from calibrant.store.graphs import put_graph

IMAGES = scenes(24)[0]


class Judge:
    def __init__(self, store, ending, images=IMAGES, **settings):
        self.store, self.ending, self.options = store, ending, GateOptions(**settings)
        source = self.put()
        rows = store_dataset(store, source, {"x": images})
        self.reference = reference_outputs(
            store, source=source, rows=rows, outputs=self.options.outputs, metric=self.options.metric
        )

    def put(self, **changes):
        return put_graph(self.store, ir.from_proto(detector(self.ending, **changes)))

    def fidelity(self, damage=lambda output, feeds: output, limit=None, **changes):
        run = open_model(self.store.path(self.put(**changes)), "onnxruntime")

        def damaged(feeds):
            return [damage(output.copy(), feeds) for output in run(feeds)]

        return measure_fidelity(self.store, self.reference, damaged, self.options, limit=limit)

    def failures(self, *damage, **changes):
        deviations = self.fidelity(*damage, **changes).deviations
        return {
            check.name for each in deviations for check, _ in fidelity_checks(each, self.options) if not check.passed
        }


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_close_detector_passes_and_a_ruined_one_fails(store, ending):
    judge = Judge(store, ending)
    assert not judge.failures(shift=0.02, bias=-5.05)
    for ruin in ({"shift": 0.5}, {"order": (1, 0, 2)}, {"bias": -9}, {"bias": 5}):
        assert "detections" in judge.failures(**ruin), ruin
    assert "sqnr" in judge.failures(bias=-5.8)
    emitted = judge.put(shift=0.02)
    accuracy = Accuracy.get(
        store, measure_accuracy(store, emitted=emitted, reference=judge.reference, runtime="onnxruntime")
    )
    used = InUse.get(store, try_in_use(store, emitted=emitted, reference=judge.reference, runtime="onnxruntime"))
    assert accuracy.deviations[0].boxes > 60
    assert in_use_check(used, accuracy.deviations, judge.options).passed


@pytest.mark.parametrize("ending", ["nms", "apart"])
def test_the_order_of_a_list_is_free_but_repeats_are_not(store, ending):
    judge = Judge(store, ending)
    assert judge.fidelity(lambda output, _: output[::-1]).budget_share < 1e-9
    assert "detections" in judge.failures(lambda output, _: np.concatenate([output, output[:1]]))
    assert "detections" in judge.failures(lambda output, _: output[:0])
    assert judge.failures(lambda output, _: output[..., None]) == {"shape"}


def test_one_near_tie_is_forgiven_only_to_a_model_that_is_otherwise_close(store):
    def swapping(images, factor=1):
        def damage(output, feeds):
            output[0, :4] += 30 * any(np.array_equal(feeds["x"][0], image) for image in images)
            output[:, 4] *= factor
            return output

        return damage

    judge = Judge(store, "nms", IMAGES[:8])
    assert not judge.failures(swapping(IMAGES[:1]))
    assert judge.failures(swapping(IMAGES[:3])) == judge.failures(swapping(IMAGES[:1], 1.05)) == {"detections"}


def test_a_tie_does_not_excuse_a_large_share_of_the_boxes(store):
    def losing_two(output, feeds):
        return output[2:] if np.array_equal(feeds["x"][0], images[0]) else output

    # Twelve squares, so bright that each counts in full.
    images = np.where(IMAGES[:4] > 0.5, 1, IMAGES[:4])
    assert Judge(store, "nms", images).failures(losing_two) == {"detections"}


def test_new_faint_boxes_count_where_fp32_is_sure_of_all_its_own(store):
    judge, invented = Judge(store, "nms"), np.array([[0, 40, 9, 60, 0.38, 1]], np.float32)
    assert "detections" in judge.failures(lambda output, _: np.concatenate([output, invented]))


def test_background_is_free_but_nan_and_keypoints_are_not(store):
    def in_background(value, columns):
        def damage(output, _):
            output[0, columns, output[0, 4:7].max(0) < 0.05] = value
            return output

        return damage

    judge = Judge(store, "pose")
    assert not judge.failures(in_background(7, slice(4)))
    assert judge.failures(in_background(np.nan, 5)) == {"finite"}
    assert "sqnr" in judge.failures(lambda output, _: np.concatenate([output[:, :7], output[:, :6:-1]], 1))


def test_keypoints_are_judged_against_their_box_and_apart_from_their_confidence(store):
    def changing(column, factor=1, shift=0):
        def damage(output, _):
            output[:, column] = factor * output[:, column] + shift
            return output

        return damage

    judge = Judge(store, "pose")
    assert not judge.failures(changing(7, shift=0.5))
    assert judge.failures(changing(7, shift=2)) == judge.failures(changing(9, factor=0.8)) == {"sqnr"}
    assert judge.failures(changing(8, shift=np.nan)) == {"finite"}


def test_one_crowded_image_that_is_lost_fails_alone(store):
    images = IMAGES.copy()
    images[5] = 0
    images[5, 0] = np.kron(np.indices((8, 8)).prod(0) % 2, np.ones((8, 8)))
    judge = Judge(store, "v8", images, min_detection_agreement=0.5)
    assert judge.failures(lambda output, feeds: output * (not np.array_equal(feeds["x"][0], images[5]))) == {
        "ruined_row"
    }


@pytest.mark.parametrize("ending", ["yolox", "padded"])
def test_the_noise_that_ranks_layers_grows_with_the_square_of_a_small_error(store, ending):
    images = IMAGES * (np.arange(24) % 4 == 0).reshape(-1, 1, 1, 1).astype(np.float32) + IMAGES / 50
    judge = Judge(store, ending, images)
    small, large = (judge.fidelity(limit=2, shift=shift).noise for shift in (0.001, 0.002))
    assert large == pytest.approx(4 * small, rel=0.05)
    assert small > 0


@pytest.mark.parametrize("ending", ["yolox", "v8", "detr", "nms", "padded", "topk", "apart"])
def test_images_in_which_nothing_is_found_are_refused(store, ending):
    with pytest.raises(InputError, match="finds too little"):
        Judge(store, ending, IMAGES / 9)


def test_a_kind_in_the_job_turns_matching_off(store):
    judge = Judge(store, "v8", IMAGES / 9, outputs={"kinds": {"y": "values"}})
    assert Reference.get(store, judge.reference).layouts[0].kind == "values"
