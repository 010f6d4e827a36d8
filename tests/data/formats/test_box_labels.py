import json

import numpy as np
import pytest
from PIL import Image
from support.datasets import labels_of, open_dataset, signature

from calibrant.config.reading import ReadOptions
from calibrant.data.load import data_digest
from calibrant.errors import InputError

PORTS = signature({"x": ("float32", (1, 3, 50, 50))})
CATEGORIES = [{"id": 7, "name": "dog"}, {"id": 3, "name": "Cat"}]
# The box (20, 10) to (60, 30) of an image of 100 x 60, once that is letterboxed.
MOVED = [10, 15, 30, 25]


def boxes_in(store, data, **options):
    dataset = open_dataset(store, PORTS, data, metric="map", image={"scale": 1, "letterbox": "centre"}, **options)
    return [np.round(boxes, 6).tolist() for _, boxes in sorted(labels_of(dataset).items())]


def write_images(folder):
    folder.mkdir(parents=True)
    for name, colour in (("a", "red"), ("b", "blue")):
        Image.new("RGB", (100, 60), colour).save(folder / f"{name}.jpg")


def write_coco(path, **changes):
    path.parent.mkdir(exist_ok=True)
    annotation = {"image_id": 1, "category_id": 7, "bbox": [20, 10, 40, 20], "segmentation": [[1, 2]]} | changes
    images = [{"id": 1, "file_name": "a.jpg"}, {"id": 2, "file_name": "b.jpg"}, {"id": 3, "file_name": "gone.jpg"}]
    path.write_text(json.dumps({"images": images, "annotations": [annotation], "categories": CATEGORIES}))


@pytest.fixture
def coco(tmp_path):
    write_images(tmp_path / "coco/val")
    write_coco(tmp_path / "coco/annotations/instances_val.json")
    (tmp_path / "coco/annotations/captions_val.json").write_text('{"images": [], "annotations": []}')
    return tmp_path / "coco"


@pytest.mark.parametrize("given", [".", "val", "annotations/instances_val.json"])
def test_coco_boxes_follow_their_image(store, coco, given):
    assert boxes_in(store, coco / given) == [[[*MOVED, 1]], []]


def test_splits_whose_images_have_the_same_names_keep_their_own_boxes(store, coco):
    write_images(coco / "train")
    write_coco(coco / "annotations/instances_train.json", category_id=3, iscrowd=1)
    assert boxes_in(store, coco / "annotations/instances_train.json") == [[[*MOVED, -1]], []]
    assert boxes_in(store, coco / "annotations/instances_val.json") == [[[*MOVED, 1]], []]


def test_categories_become_the_models_classes(store, coco):
    assert boxes_in(store, coco, classes=("bird", "cat", "dog"))[0][0][4] == 2
    assert boxes_in(store, coco, category_ids=True)[0][0][4] == 7
    with pytest.raises(InputError, match="has no class 'dog'"):
        boxes_in(store, coco, classes=("cat", "hound"))


@pytest.mark.parametrize(
    ("changes", "problem"), [({"bbox": [1, 2]}, r"annotations\.0\.bbox"), ({"image_id": 9}, "does not list")]
)
def test_a_broken_coco_file_is_named(store, tmp_path, changes, problem):
    write_images(tmp_path / "set")
    write_coco(tmp_path / "set/boxes.json", **changes)
    with pytest.raises(InputError, match=rf"boxes\.json.*{problem}"):
        boxes_in(store, tmp_path / "set")


@pytest.mark.parametrize(("images", "labels"), [("images/val", "labels/val"), ("flat", "flat")])
def test_yolo_boxes_and_polygons(store, tmp_path, images, labels):
    write_images(folder := tmp_path / "set" / images)
    (path := tmp_path / "set" / labels / "a.txt").parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"4 0.4 {1 / 3} 0.4 {1 / 3}\r\n\r\n2 0.2 0.5 0.6 0.5 0.4 {1 / 6}\r\n")
    assert boxes_in(store, folder) == boxes_in(store, tmp_path / "set") == [[[*MOVED, 4], [*MOVED, 2]], []]
    before = data_digest(folder, model=None, options=ReadOptions(), metric="map")
    path.write_text("4 20 10 60 30")
    assert data_digest(folder, model=None, options=ReadOptions(), metric="map") != before
    with pytest.raises(InputError, match=r"a\.txt line 1: .* is no box"):
        boxes_in(store, folder)
