import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from support.datasets import labels_of, open_dataset, rows_of, signature

from calibrant.config.reading import ReadOptions
from calibrant.data.load import data_digest, locate_data
from calibrant.errors import InputError

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
PLANES = PIXELS.transpose(2, 0, 1)
RAW = {"scale": 1}


def model(*shape, dtype="float32", classes=2):
    return signature({"x": (dtype, shape or ("batch", 3, "h", "w"))}, {"y": ("float32", ("batch", classes))})


def save(path, image=PIXELS, **settings):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **settings)
    return path


def shade(value):
    return np.full((2, 2, 3), value, np.uint8)


@pytest.fixture
def photos(tmp_path):
    return tmp_path / "photos"


@pytest.fixture
def prepared(store, photos):
    def prepared(image=PIXELS, ports=None, saving=None, **settings):
        path = save(photos / "one.png", image, **saving or {})
        return np.array(rows_of(open_dataset(store, ports or model(), path, image=settings))[0])

    return prepared


def shades_and_labels(dataset):
    shades, labels = rows_of(dataset), labels_of(dataset)
    return {shades[row][0][0][0]: labels[row] for row in shades}


def test_pixels_are_scaled_centred_and_ordered_as_the_job_says(prepared):
    mean, std = np.array([0.1, 0.2, 0.3]), np.array([0.5, 1, 2])
    expected = (PIXELS[..., ::-1] / 255 - mean) / std
    found = prepared(ports=model("batch", 4, 6, 3), mean=tuple(mean), std=tuple(std), channels="bgr")
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_the_shorter_side_is_resized_and_the_centre_is_cropped(prepared):
    large = np.asarray(Image.fromarray(PIXELS).resize((12, 8), Image.Resampling.BICUBIC)).transpose(2, 0, 1)
    np.testing.assert_array_equal(prepared(resize=8, crop=6, resample="bicubic", **RAW), large[:, 1:7, 3:9])
    square = model("batch", 3, 8, 8)
    np.testing.assert_array_equal(prepared(ports=square, resize=8, resample="bicubic", **RAW), large[:, :, 2:10])
    assert prepared(resize=8, longest=9, **RAW).shape == (3, 6, 9)


@pytest.mark.parametrize(
    ("declared", "shape"),
    [(("batch", 3, 5, 7), (3, 5, 7)), (("batch", 3, 8, "w"), (3, 8, 12)), (("batch", 1, 5, 5), (1, 5, 5))],
)
def test_the_models_shape_sets_the_size_by_default(prepared, declared, shape):
    assert prepared(ports=model(*declared), **RAW).shape == shape


def test_a_model_that_takes_bytes_needs_no_settings(prepared):
    np.testing.assert_array_equal(prepared(ports=model("batch", "h", "w", 3, dtype="uint8")), PIXELS)


def test_grey_deep_and_transparent_images_become_rgb(prepared):
    grey = PIXELS[..., 0]
    np.testing.assert_array_equal(prepared(grey, **RAW), [grey] * 3)
    np.testing.assert_array_equal(prepared(grey.astype(np.uint16) * 257, **RAW), [grey] * 3)
    alpha = np.full((4, 6, 1), 255, np.uint8)
    alpha[0, 0] = 0
    expected = np.where(alpha, PIXELS, 255).transpose(2, 0, 1)
    np.testing.assert_array_equal(prepared(np.concatenate([PIXELS, alpha], axis=2), **RAW), expected)


def test_exif_rotation_is_undone(prepared):
    exif = Image.Exif()
    exif[0x0112] = 6
    np.testing.assert_array_equal(prepared(np.rot90(PIXELS), saving={"exif": exif}, **RAW), PLANES)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "what range its pixels have"),
        ({"mean": 127}, "mean is above 1"),
        ({"mean": (0.5, 0.5)}, "mean has 2 numbers"),
        ({"crop": 3, **RAW}, r"one\.png: its shape is \[3, 3, 3\]. The model takes 'x' as float32 \[batch, 3, 4, 4\]"),
    ],
)
def test_settings_that_cannot_be_right_are_refused(prepared, settings, message):
    with pytest.raises(InputError, match=message):
        prepared(ports=model("batch", 3, 4, 4), **settings)


def test_the_job_overrides_the_preprocessor_beside_the_model(store, tmp_path, photos):
    (tmp_path / "preprocessor_config.json").write_text('{"do_rescale": false, "image_mean": 10, "image_std": 2}')
    save(photos / "one.png")
    dataset = open_dataset(store, model(), photos, beside=tmp_path, image={"std": 4})
    np.testing.assert_array_equal(rows_of(dataset)[0], (PLANES - 10.0) / 4)


def test_class_folders_give_labels_and_stray_files_are_left(store, photos):
    for name, value in {"dog/a.png": 1, "cat/b.PNG": 2, "cat/c.bmp": 3, ".thumbs/d.png": 4}.items():
        save(photos / name, shade(value))
    for name in ("cat/._b.png", "cat/Thumbs.db", "notes.txt", "README.txt", "cat/sizes.csv"):
        (photos / name).write_bytes(b"\xff\x00")
    (photos / "cat" / "loop").symlink_to(photos)
    for spec in (photos, f"{photos}/*/*"):
        assert shades_and_labels(open_dataset(store, model(), spec, image=RAW)) == {1: 1, 2: 0, 3: 0}


def test_folders_that_are_no_classes_cost_only_a_note(store, photos):
    save(photos / "monday" / "a.png", shade(1))
    save(photos / "tuesday" / "a.png", shade(2))
    dataset = open_dataset(store, model(classes=10), photos, image=RAW)
    assert (len(dataset), dataset.has_labels) == (2, False)
    assert "monday/a.png" in dataset.notes[0]


def test_a_label_table_is_found_among_the_images(store, photos):
    for value in (1, 2, 3):
        save(photos / "images" / f"{value}.png", shade(value))
    (photos / "credits.csv").write_text("file,author\n1.png,someone\n")
    (photos / "truth.csv").write_text("File;Label\n2.PNG;0\n;\nimages\\1.png;1\n")
    for spec in (photos, photos / "truth.csv"):
        assert shades_and_labels(open_dataset(store, model(), spec, image=RAW)) == {1: 1, 2: 0}
    assert {path.name for path in locate_data(str(photos), options=ReadOptions())} == {"truth.csv", "1.png", "2.png"}
    assert len(open_dataset(store, model(), photos, image=RAW, label=False)) == 3


def test_missing_and_damaged_images_are_named(store, photos):
    path = save(photos / "a.png")
    (photos / "b.png").write_bytes(path.read_bytes()[:60])
    with pytest.raises(InputError, match=r"photos/b\.png: the image cannot be read"):
        open_dataset(store, model(), photos, image=RAW)
    (photos / "labels.csv").write_text("file,label\na.png,0\nc.png,1\n")
    with pytest.raises(InputError, match=r"labels\.csv line 3, column 'file': 'c\.png' is no file"):
        open_dataset(store, model(), photos, image=RAW)


def test_images_come_from_parquet_and_from_memory(store, tmp_path):
    Image.fromarray(PIXELS).save(encoded := io.BytesIO(), "PNG")
    pq.write_table(pa.table({"image": [{"bytes": encoded.getvalue(), "path": "gone.png"}]}), tmp_path / "a.parquet")
    for data in (tmp_path / "a.parquet", [Image.fromarray(PIXELS)], [save(tmp_path / "a.png")]):
        assert rows_of(open_dataset(store, model(), data, image=RAW)) == {0: PLANES.tolist()}


def test_of_many_images_a_steady_sample_is_read(store, photos):
    def sample():
        dataset = open_dataset(store, model(), photos, image={"max_images": 5, **RAW})
        assert "A sample of 5" in dataset.notes[0]
        return {pixels[0][0][0] for pixels in rows_of(dataset).values()}

    for value in range(12):
        save(photos / f"{value}.png", shade(value))
    before = sample()
    save(photos / "new.png", shade(99))
    assert len(before) == 5
    assert sample() - before <= {99}


def test_the_digest_follows_images_their_classes_and_the_preprocessor(tmp_path, photos):
    def digest():
        return data_digest(photos, model=str(tmp_path / "model.onnx"), options=ReadOptions())

    save(photos / "cat" / "a.png", shade(1))
    seen = [digest()]
    (photos / "model.int8.onnx").write_text("output")
    assert digest() == seen[0]
    for change in (
        lambda: save(photos / "cat" / "a.png", shade(2)),
        lambda: (photos / "cat").rename(photos / "dog"),
        lambda: (tmp_path / "preprocessor_config.json").write_text("{}"),
    ):
        change()
        assert digest() not in seen
        seen.append(digest())


@pytest.mark.parametrize(("sides", "real"), [(("h", "w"), (4, 6)), ((4, 4), (2, 3))])
def test_a_pixel_mask_tells_the_image_from_its_padding(store, tmp_path, photos, sides, real):
    config = {"image_processor_type": "DetrImageProcessor", "do_resize": False, "pad_size": {"height": 8, "width": 8}}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    ports = signature({"x": ("float32", ("batch", 3, "h", "w")), "pixel_mask": ("int64", ("batch", *sides))})
    mask = np.array(rows_of(open_dataset(store, ports, save(photos / "a.png"), beside=tmp_path), "pixel_mask")[0])
    assert mask[: real[0], : real[1]].all()
    assert mask.sum() == real[0] * real[1]
