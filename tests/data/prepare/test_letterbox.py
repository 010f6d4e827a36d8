import numpy as np
import pytest
from PIL import Image
from support.datasets import open_dataset, signature, store_dataset
from support.pictures import picture

from calibrant.config.reading import ImageOptions
from calibrant.data.dataset import Dataset
from calibrant.data.prepare.images import ImagePreparer
from calibrant.data.stored import StoredRows
from calibrant.errors import InputError
from calibrant.graph.signature import Port

FREE, SQUARE = (1, 3, "h", "w"), (1, 3, 64, 64)


def preparer(shape, dtype="float32", **options):
    return ImagePreparer(Port(name="x", dtype=dtype, shape=shape), ImageOptions(**options), None)


@pytest.mark.parametrize(
    ("shape", "options", "size", "box"),
    [
        (SQUARE, {"letterbox": "corner"}, (64, 64), [0, 0, 64, 26]),
        (SQUARE, {"letterbox": True}, (64, 64), [0, 18, 64, 45]),
        (FREE, {"letterbox": "centre", "resize": 60}, (60, 60), [0, 17, 60, 42]),
        (FREE, {"letterbox": "corner", "multiple_of": 32}, (64, 128), [0, 0, 120, 50]),
        (FREE, {"multiple_of": 16}, (48, 128), [0, 0, 128, 48]),
        ((1, 3, 25, "w"), {"multiple_of": 8}, (25, 64), [0, 0, 64, 25]),
        (SQUARE, {"resize": 64}, (64, 64), [0, 0, 64, 64]),
    ],
)
def test_an_image_lies_where_its_placement_says(shape, options, size, box):
    made = preparer(shape, scale=1, **options).read(Image.new("RGB", (120, 50), "white"))
    expected = np.full(size, 114)
    expected[box[1] : box[3], box[0] : box[2]] = 255
    np.testing.assert_array_equal(made.values, [expected] * 3)
    assert made.placement.moved(np.array([0, 0, 1, 1]), is_relative=True).tolist() == box


def test_letterboxing_cannot_go_with_a_crop():
    with pytest.raises(InputError, match="cannot go with a crop"):
        preparer(SQUARE, scale=1, letterbox="centre", crop=32)


@pytest.mark.parametrize(
    ("shape", "dtype"), [(SQUARE, "float32"), (("n", 64, 64, 3), "float16"), (("n", 64, 64), "float32")]
)
def test_photos_are_stored_in_8_bits_and_fed_as_the_same_tensors(store, tmp_path, shape, dtype):
    colours = 3 if len(shape) == 4 else 1
    mean, std = np.float32([0.4, 0.5, 0.45][:colours]), np.float32([0.2, 0.25, 0.3][:colours])
    (folder := tmp_path / "photos").mkdir()
    tensors = []
    for number in (0, 2):
        picture(number).save(folder / f"{number}.png")
        resized = picture(number).convert("RGB" if colours == 3 else "L").resize((64, 64), Image.Resampling.BILINEAR)
        values = ((np.asarray(resized, np.float32) / np.float32(255) - mean) / std).astype(dtype)
        tensors.append(values.transpose(2, 0, 1) if shape == SQUARE else values)
    ports = signature({"x": (dtype, shape)})
    rows = store_dataset(store, ports, folder, image={"mean": mean.tolist(), "std": std.tolist()})
    assert store.path(StoredRows.get(store, rows).content).stat().st_size == 2 * 64 * 64 * colours
    given = open_dataset(store, ports, {"x": np.array(tensors)})
    for ours, theirs in zip(Dataset(store, rows).batches(2), given.batches(2), strict=True):
        assert ours.feeds["x"].tobytes() == theirs.feeds["x"].tobytes()
        assert ours.keys.tolist() == theirs.keys.tolist()


def test_pixels_survive_the_trimming_of_a_text_beside_them(store):
    ports = {"x": ("float32", ("n", 3, 64, 64))} | dict.fromkeys(("input_ids", "attention_mask"), ("int64", ("n", "t")))
    rows = [{"x": picture(2), "input_ids": [5, 6 + at, 0], "attention_mask": [1, 1, 0]} for at in range(2)]
    ref = store_dataset(store, signature(ports), lambda: rows, image={"std": 1})
    feeds = next(Dataset(store, ref).batches(2)).feeds
    assert feeds["input_ids"].shape == (2, 2)
    np.testing.assert_array_equal(feeds["x"], [preparer(SQUARE, std=1).prepare(picture(2))] * 2)
