import base64

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from PIL import Image
from support.datasets import open_dataset, signature, store_dataset, write_tokenizer

from calibrant.config.reading import ReadOptions
from calibrant.data.formats.table import MAX_ROWS
from calibrant.data.load import data_digest
from calibrant.data.write import RowWriter
from calibrant.errors import InputError

X = np.arange(24, dtype=np.float32).reshape(6, 4)
LABELS = [0, 1, 2, 0, 1, 2]
EXPECTED = list(zip(X.tolist(), LABELS, strict=True))
TABLE = pa.table({"x": X.tolist(), "label": LABELS})
DENSE = signature({"x": ("float32", ("batch", 4))})
TWO_CLASSES = {"y": ("float32", ("batch", 2))}
PICTURES = signature({"x": ("uint8", ("batch", 1, 1, 3))}, TWO_CLASSES)
ORANGE = (200, 100, 50)
# 64 x 64 pixels of that colour. The decoder that Calibrant uses cannot write one.
HEIC = base64.b64decode(
    "AAAAHGZ0eXBoZWljAAAAAG1pZjFoZWljbWlhZgAAAVZtZXRhAAAAAAAAACFoZGxyAAAAAAAAAABwaWN0AAAAAAAAAAAAAAAAAAAAACJpbG9jAAAA"
    "AERAAAEAAQAAAAABegABAAAAAAAAAB4AAAAjaWluZgAAAAAAAQAAABVpbmZlAgAAAAABAABodmMxAAAAAA5waXRtAAAAAAABAAAA1mlwcnAAAAC3"
    "aXBjbwAAAHhodmNDAQNwAAAAkAAAAAAAHvAA/P34+AAADwNgAAEAGEABDAH//wNwAAADAJAAAAMAAAMAHroCQGEAAQArQgEBA3AAAAMAkAAAAwAA"
    "AwAeoCCBBZbqSSmubgIaDAgAAAMAyAAAAwAIQGIAAQAHRAHBcrAiQAAAABNjb2xybmNseAABAA0ABoAAAAAUaXNwZQAAAAAAAABAAAAAQAAAABBw"
    "aXhpAAAAAAMICAgAAAAXaXBtYQAAAAAAAAABAAEEgQIDBAAAACZtZGF0AAAAGigBrwY4Wvz9N6o3///KQx6H9kfKq8QmP1+A"
)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "rows"


def made(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def labelled(dataset):
    rows = [(next(iter(batch.feeds.values()))[0].tolist(), batch.labels.item()) for batch in dataset.batches(1)]
    return sorted(rows)


def test_the_caches_of_a_datasets_folder_are_passed_over_by_name(store, folder):
    pa.feather.write_feather(TABLE, made(folder / "data-00000-of-00001.arrow"))
    pa.feather.write_feather(TABLE[:2], folder / "cache-1c80317fa3b1799d.arrow")
    for name in ("state.json", "dataset_info.json", "README.md", "more.xlsx"):
        (folder / name).write_text("{}")
    dataset = open_dataset(store, DENSE, folder)
    assert labelled(dataset) == EXPECTED
    assert "'cache-1c80317fa3b1799d.arrow', 'more.xlsx'." in " ".join(dataset.notes)
    assert len(open_dataset(store, DENSE, f"{folder}/*.arrow")) == 6


@pytest.mark.parametrize(("column", "options"), [("label", {}), ("truth", {"label": "truth"})])
def test_a_partition_is_a_column(store, folder, column, options):
    table = pa.table({**dict(zip("abcd", X.T, strict=True)), "year": [2020, 2021] * 3, column: LABELS})
    pq.write_to_dataset(table, folder, partition_cols=[column, "year"])
    assert labelled(open_dataset(store, DENSE, folder, **options)) == EXPECTED


@pytest.mark.parametrize(("name", "content"), [("a.txt", "{}\n\n"), ("a.csv", "text\n{}\n"), ("a.jsonl", '"{}"')])
def test_texts_take_their_class_from_their_folder(store, tmp_path, folder, name, content):
    beside = write_tokenizer(tmp_path / "model", ["good", "bad"])
    model = signature({"input_ids": ("int64", ("batch", "seq"))}, TWO_CLASSES)
    made(folder / "pos" / name).write_text(content.format("good"))
    made(folder / "neg" / name).write_text(content.format("bad"))
    assert labelled(open_dataset(store, model, folder, beside=beside)) == [([2, 4, 3], 1), ([2, 5, 3], 0)]
    digest = data_digest(folder, model=None, options=ReadOptions())
    (folder / "pos").rename(folder / "other")
    assert data_digest(folder, model=None, options=ReadOptions()) != digest


@pytest.mark.parametrize(
    ("names", "are_classes"),
    [(("bus", "car", "train"), True), (("test", "train", "val"), False), (("0", "1", "2"), False)],
)
def test_splits_and_shards_are_no_classes(store, folder, names, are_classes):
    for at, (row, label) in enumerate(EXPECTED):
        np.save(made(folder / names[label] / f"{at}.npy"), row)
    dataset = open_dataset(store, DENSE, folder)
    assert (len(dataset), dataset.has_labels) == (6, are_classes)
    assert not are_classes or labelled(dataset) == EXPECTED


def test_numbered_folders_of_tables_are_shards(store, folder):
    for shard, (row, _) in enumerate(EXPECTED):
        np.savetxt(made(folder / str(shard) / "rows.csv"), [row, row], delimiter=",")
    dataset = open_dataset(store, DENSE, folder)
    assert (len(dataset), dataset.has_labels) == (12, False)


def test_every_usual_image_is_read_whatever_its_class_is_called(store, folder):
    for name, kind in {"license/a.jfif": "JPEG", "license/b.avif": "AVIF", "passport/license.png": "PNG"}.items():
        Image.new("RGB", (16, 16), ORANGE).save(made(folder / name), kind)
    (folder / "passport" / "c.HEIC").write_bytes(HEIC)
    (folder / "LICENSE.txt").write_text("free")
    pixels, labels = zip(*labelled(open_dataset(store, PICTURES, folder)), strict=True)
    np.testing.assert_allclose(np.squeeze(pixels), [ORANGE] * 4, atol=3)
    assert sorted(labels) == [0, 0, 1, 1]
    (folder / "passport" / "c.HEIC").write_bytes(HEIC[:-20])
    with pytest.raises(InputError, match=r"c\.HEIC: .*Remove it"):
        open_dataset(store, PICTURES, folder)


@pytest.mark.parametrize("step_shape", [(), (1,)])
@pytest.mark.parametrize("layout", ["{name}.npy", "{row}/{name}.npy", "{name}/{row}.npy", "{name}_{row}.npy", "npz"])
def test_each_input_may_have_a_file_of_its_own(store, folder, layout, step_shape):
    model = signature({"sample": ("float32", ("batch", 4)), "timestep": ("int64", step_shape)})
    arrays = {"sample": X, "timestep": np.arange(6) // 2}
    for row in range(6):
        for name, array in arrays.items():
            if layout != "npz":
                np.save(made(folder / layout.format(name=name, row=row)), array[row] if "row" in layout else array)
            elif row % 2:
                np.savez(made(folder / f"{row}.npz"), sample=X[row - 1 : row + 1], timestep=row // 2)
    feeds = [batch.feeds for batch in open_dataset(store, model, folder).batches(1)]
    found = sorted((row, feed["timestep"].item()) for feed in feeds for row in feed["sample"].tolist())
    assert found == list(zip(X.tolist(), arrays["timestep"], strict=True))


@pytest.mark.parametrize("port", ["x", "input"])
@pytest.mark.parametrize("names", [("x", "labels"), ("images", "labels"), ("X", "y"), ("X_test", "y_test")])
def test_labels_may_have_a_file_of_their_own(store, folder, names, port):
    np.save(made(folder / names[0]), X)
    np.save(folder / names[1], LABELS)
    assert labelled(open_dataset(store, signature({port: ("float32", ("batch", 4))}), folder)) == EXPECTED


@pytest.mark.parametrize("suffix", [".npy", ".parquet", ".arrow", ".txt"])
def test_too_many_rows_are_refused_before_one_is_prepared(store, folder, monkeypatch, suffix):
    half = np.zeros(MAX_ROWS // 2 + 1, np.uint8)
    write = {
        ".npy": lambda path: np.save(path, half[:, None]),
        ".parquet": lambda path: pq.write_table(pa.table({"x": half}), path),
        ".arrow": lambda path: pa.feather.write_feather(pa.table({"x": half}), path),
        ".txt": lambda path: path.write_text("0\n" * len(half)),
    }
    for shard in "ab":
        write[suffix](made(folder / f"{shard}{suffix}"))
    monkeypatch.delattr(RowWriter, "add")
    with pytest.raises(InputError, match="more than 1,000,000 rows"):
        open_dataset(store, signature({"x": ("float32", ("batch", 1))}), folder)


def test_a_file_named_by_its_hash_is_no_member_of_the_store(store, folder):
    name = f"{'ab' * 32}.parquet"
    Image.new("RGB", (1, 1)).save(made(folder / "a.png"))
    Image.new("RGB", (1, 1)).save(folder / "b.png")
    pq.write_table(pa.table({"file": ["a.png", "b.png"]}), folder / name)
    rows = store_dataset(store, PICTURES, folder / name, image={"max_images": 1})
    assert name.encode() in store.path(rows).read_bytes()
    assert store.is_intact(rows)
