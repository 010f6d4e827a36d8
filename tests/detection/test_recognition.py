import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest
from support.detectors import ENDINGS, SIDE, detector, scenes

from calibrant.detection.metadata import read_metadata
from calibrant.detection.recognition import Clues, recognise

SIZE = SIDE, SIDE
IMAGES, TRUTHS = scenes(4)
AFTER_NMS = Clues(frozenset(), frozenset(range(5)), None)


def answers_of(model, images=IMAGES):
    session = ort.InferenceSession(model.SerializeToString())
    return [(SIZE, session.run(None, {"x": image[None]})) for image in images]


def assert_reads_the_truth(head, answers):
    for (_, outputs), truth in zip(answers, TRUTHS, strict=True):
        found = head.detections(head.lines(outputs, SIZE)[0], 0.3)
        table = np.column_stack([found.corners, found.classes])
        np.testing.assert_allclose(sorted(table.tolist(), key=sum), sorted(truth, key=sum), atol=0.3)


@pytest.mark.parametrize("ending", ENDINGS)
def test_every_ending_is_read_as_the_same_boxes(ending):
    model = detector(ending)
    answers = answers_of(model)
    head = recognise(Clues.of(ir.from_proto(model)), answers)
    assert_reads_the_truth(head, answers)
    assert bool(head.extras) == (ending == "pose")


def padded(table):
    return np.pad(table, [(0, 2)] + [(0, 0)] * (table.ndim - 1), constant_values=0.5)[None]


@pytest.mark.parametrize(
    "repack",
    [
        lambda t: [t[:, [5, 4, 0, 1, 2, 3]]],
        lambda t: [t[:, [0, 1, 2, 3, 5, 4]]],
        lambda t: [np.insert(t[:, [0, 1, 2, 3, 5, 4]], 0, 0, 1)],
        lambda t: [t[None, :, :5], t[None, :, 5].astype(int)],
        lambda t: [t[:, :4] / SIDE, t[:, 5], t[:, 4], t[:, None, :4] * 9],
        lambda t: [np.array([[len(t)]]), padded(t[:, :4]), padded(t[:, 4]), padded(t[:, 5]).astype(int)],
    ],
    ids=["paddle", "class first", "yolov7", "mmdeploy", "relative with masks", "counted"],
)
def test_lists_in_other_exporters_packings(repack):
    answers = [(SIZE, repack(table)) for _, (table,) in answers_of(detector("nms"))]
    head = recognise(AFTER_NMS, answers)
    assert_reads_the_truth(head, answers)
    assert sorted(head.outputs) == list(range(len(answers[0][1])))


def test_a_lists_masks_may_have_each_images_size():
    tables = (table for _, (table,) in answers_of(detector("nms")))
    answers = [(SIZE, [t[:, :4], t[:, 4], np.ones((len(t), 1, 4, 4 + at))]) for at, t in enumerate(tables)]
    assert [extra.output for extra in recognise(AFTER_NMS, answers).extras] == [2]


def test_what_only_looks_like_a_head_is_none():
    def head_of(make, clues):
        return recognise(clues, [(SIZE, make(np.random.default_rng(seed))) for seed in range(4)])

    plain, ranked = Clues(frozenset(), frozenset(), None), Clues(frozenset({0, 1}), frozenset(), None)
    assert not head_of(lambda random: [random.normal(size=(1, 64, 16))], plain)
    assert not head_of(lambda random: [random.uniform(0, 0.1, size=(1, 64, 16))], plain)
    # Features after a Relu, of which the fifth is dead.
    assert not head_of(lambda random: [random.normal(size=(1, 64, 16)).clip(0) * (np.arange(16) != 4)], plain)
    assert not head_of(lambda random: [-np.sort(-random.random((8, 5))), random.integers(9, size=(8, 5))], ranked)
    assert not head_of(lambda _: answers_of(detector("v8", bias=0), IMAGES[:1])[0][1], plain)
    assert not recognise(plain, answers_of(detector("nms")))
    assert not recognise(plain, answers_of(detector("v8")), without=[0])


def test_the_names_in_the_metadata_tell_where_the_classes_end():
    answers = [(SIZE, [np.concatenate([y, y[:, 4:5] / 2], 1)]) for _, (y,) in answers_of(detector("v8"))]
    model = detector("v8", stride="8", names="{0: 'r', 1: 'g', 2: 'b'}", task="obb")
    head = recognise(Clues.of(ir.from_proto(model)), answers)
    assert (head.scores.stop, head.extras[0].start, head.objectness) == (7, 7, None)


@pytest.mark.parametrize("names", ["{1: 'a'}", "a, b", "[" * 9999, "__import__('os')", "{[]: 1}", ""])
def test_metadata_of_another_form_is_passed_over(names):
    assert read_metadata({"stride": "32", "names": "['a']", "imgsz": "[64, 96]"}).size == (64, 96)
    assert read_metadata({"stride": "32", "names": names}) is None
