import sys
import tracemalloc

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from support.datasets import labels_of, open_dataset, rows_of, signature, store_dataset

from calibrant.config.loading import load_job
from calibrant.data.stored import StoredRows
from calibrant.errors import InputError

X = np.arange(24, dtype=np.float32).reshape(6, 4)
LABELS = np.array([0, 1, 2, 0, 1, 2])
ROWS, LABELLED = dict(enumerate(X.tolist())), dict(enumerate(LABELS.tolist()))
DENSE = signature({"x": ("float32", ("batch", 4))})
TOKENS = dict.fromkeys(("input_ids", "attention_mask"), ("int64", ("batch", "seq")))
RECURRENT = signature({"x": ("float32", (None, None)), "state": ("float32", (2, None, 3)), "rate": ("int64", ())})
TABLE = pa.table({"x": X.tolist(), "label": LABELS})


def write_stream(path):
    with pa.ipc.new_stream(path, TABLE.schema) as writer:
        writer.write_table(TABLE, 4)


WRITERS = {
    "named.npz": lambda path: np.savez(path, X=X.astype(np.float64), label=LABELS, other=np.zeros(2)),
    "packed.npz": lambda path: np.savez_compressed(path, x=np.asfortranarray(X), labels=LABELS),
    "unnamed.npz": lambda path: np.savez(path, X[:, None], LABELS),
    "lists.parquet": lambda path: pq.write_table(TABLE, path, row_group_size=4),
    "file.arrow": lambda path: pa.feather.write_feather(TABLE, path),
    "stream.arrow": write_stream,
    "lists.jsonl": lambda path: TABLE.to_pandas().to_json(path, orient="records", lines=True),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_the_same_rows(store, tmp_path, name):
    WRITERS[name](tmp_path / name)
    dataset = open_dataset(store, DENSE, tmp_path / name)
    first = int(name.endswith(".jsonl"))
    assert rows_of(dataset) == dict(enumerate(X.tolist(), first))
    assert labels_of(dataset) == dict(enumerate(LABELS.tolist(), first))


@pytest.mark.parametrize(
    "data",
    [
        {"x": X, "label": LABELS},
        (X, LABELS),
        TABLE,
        TABLE.to_pandas(),
        TABLE.to_batches(4),
        TABLE.to_pylist(),
        [{"x": X[:5], "label": LABELS[:5]}, {"x": X[5:], "label": LABELS[5:]}],
        [[X[:3], LABELS[:3]], [X[3:], LABELS[3:]]],
        [({"x": X[:3]}, LABELS[:3]), ({"x": X[3:]}, LABELS[3:])],
        list(zip(X, LABELS, strict=True)),
        lambda: iter([(X[:2], LABELS[:2]), (X[2:], LABELS[2:])]),
    ],
)
def test_objects_in_memory_give_the_same_rows(store, data):
    dataset = open_dataset(store, DENSE, data)
    assert (rows_of(dataset), labels_of(dataset)) == (ROWS, LABELLED)


@pytest.mark.parametrize("data", [X, list(X), X.tolist(), [X[:3], X[3:]], (X[:2], X[2:4], X[4:]), (X[:3], X[3:])])
def test_bare_arrays_are_never_taken_for_labels(store, data):
    dataset = open_dataset(store, DENSE, data)
    assert (rows_of(dataset), dataset.has_labels) == (ROWS, False)


@pytest.mark.parametrize(
    "content",
    [
        "a,b,c,d\n0.5,1,2,3\n",
        ",a,b,c,d,label\n7,0.5,1,2,3,1\n",
        "Table 1\na;b;c;d\n0,5;1;2;3\n",
        "0.5,1,2,3\n",
        "0,1,2,3\n0.5,1,2,3\n",
        "x\n0.5 1 2 3\n",
        'x\n"[0.5, 1, 2, 3]"\n',
    ],
)
def test_a_table_of_features_is_one_input(store, tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    assert list(rows_of(open_dataset(store, DENSE, tmp_path / "a.csv")).values()) == [[0.5, 1, 2, 3]]


def test_a_comma_is_decimal_only_where_the_file_shows_it(store, tmp_path):
    (path := tmp_path / "a.csv").write_text("a;b;c;d\n2,615;4,75;1.923,5;\N{MINUS SIGN}1,5\n")
    np.testing.assert_allclose(rows_of(open_dataset(store, DENSE, path))[2], [2.615, 4.75, 1923.5, -1.5])
    path.write_text("a;b;c;d\n1;2,615;3;4\n")
    with pytest.raises(InputError, match="line 2, column 'b': '2,615' could be a fraction or thousands"):
        open_dataset(store, DENSE, path)


def test_folders_and_globs_hold_samples_or_batches(store, tmp_path):
    (folder := tmp_path / "rows").mkdir()
    for name, array in {"a": X[0], "b": X[1:2], "c": X[2:]}.items():
        np.save(folder / f"{name}.npy", array)
    (folder / "info.json").write_text("{}")
    for spec in (folder, f"{tmp_path}/**/*.npy", f"{folder}/*"):
        (batch,) = open_dataset(store, DENSE, spec).batches(8)
        assert sorted(batch.feeds["x"].tolist()) == X.tolist()


@pytest.mark.parametrize("names", [("", ""), ("b", "a"), ("data_0", "data_1")])
def test_onnx_test_sets_feed_by_name_or_else_by_place(store, tmp_path, names):
    for number, row in enumerate(X):
        (folder := tmp_path / "sets" / f"test_data_set_{number}").mkdir(parents=True)
        for file, name, array in zip(("input_0", "input_1", "output_0"), (*names, ""), (row, -row, row), strict=True):
            onnx.save_tensor(onnx.numpy_helper.from_array(array[None], name), folder / f"{file}.pb")
    model = signature(dict.fromkeys("ab", ("float32", (1, 4))))
    first = "b" if "b" in names else "a"
    batches = open_dataset(store, model, tmp_path / "sets").batches(8)
    assert sorted(batch.feeds[first][0].tolist() for batch in batches) == X.tolist()


def test_a_function_is_named_by_its_module_or_its_file(store, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "own_feeds.py").write_text("def rows():\n    yield {'x': [[1, 2, 3, 4]]}\n")
    (tmp_path / "job.yaml").write_text("model: m.onnx\ndata: own_feeds.py:rows\n")
    beside_job = load_job(tmp_path / "job.yaml").data
    assert rows_of(open_dataset(store, DENSE, beside_job)) == {0: [1, 2, 3, 4]}
    monkeypatch.chdir(tmp_path)
    assert rows_of(open_dataset(store, DENSE, "own_feeds:rows")) == {0: [1, 2, 3, 4]}
    (tmp_path / "own_feeds.py").write_text("def rows():\n    yield 1 / 0\n")
    with pytest.raises(InputError, match="rows failed with ZeroDivisionError"):
        open_dataset(store, DENSE, beside_job)
    with pytest.raises(InputError, match="cannot be imported"):
        open_dataset(store, DENSE, "own_feeds:absent")


def test_a_fixed_batch_is_filled_with_rows_that_do_not_count(store):
    batches = list(open_dataset(store, signature({"x": ("float32", (4, 4))}), X).batches(32))
    assert [(len(batch), batch.fed_rows, batch.feeds["x"].shape) for batch in batches] == [
        (4, 4, (4, 4)),
        (2, 4, (4, 4)),
    ]


def test_a_model_without_a_batch_axis_gets_one_row_at_a_time(store):
    model = signature({"x": ("float32", (2, 2))}, {"y": ("float32", (5,))})
    batches = list(open_dataset(store, model, X.reshape(6, 2, 2)).batches(32))
    assert [(batch.fed_rows, batch.feeds["x"].shape) for batch in batches] == [(1, (2, 2))] * 6


def test_only_rows_of_one_shape_share_a_batch(store):
    model = signature({"x": ("float32", ("batch", "time", 2))})
    rows = [np.full((length, 2), at) for at, length in enumerate((3, 5, 3))]
    assert [batch.feeds["x"].shape for batch in open_dataset(store, model, rows).batches(8)] == [(2, 3, 2), (1, 5, 2)]


def test_scalars_and_states_come_from_arrays_functions_or_constants(store):
    states = np.ones((6, 2, 1, 3))
    for data, constants in (
        ({"x": X, "state": states, "rate": 8}, {}),
        ({"x": X, "state": states[:, :, 0], "rate": [8] * 6}, {}),
        ([{"x": row[None], "state": states[0], "rate": np.array(8)} for row in X], {}),
        (X, {"state": 1, "rate": 8}),
    ):
        dataset = open_dataset(store, RECURRENT, data, constants=constants)
        feeds = next(dataset.batches(8)).feeds
        assert rows_of(dataset) == ROWS
        assert (feeds["state"].tolist(), feeds["rate"].tolist()) == (states[0].tolist(), 8)
        assert feeds["rate"].dtype == np.int64


def test_a_state_that_never_varies_is_called_out(store):
    (note,) = open_dataset(store, RECURRENT, {"x": X, "state": np.zeros((6, 2, 3)), "rate": 8}).notes
    assert note.startswith("'state' is the same in all rows")


def test_a_decoder_gets_empty_caches_positions_and_a_mask(store):
    inputs = TOKENS | {
        "position_ids": ("int64", ("batch", "seq")),
        "past_key_values.0.key": ("float32", ("batch", 2, "past", 4)),
        "use_cache_branch": ("bool", (1,)),
    }
    (batch,) = open_dataset(store, signature(inputs), {"input_ids": [[5, 6, 7], [8, 9]]}).batches(8)
    assert batch.feeds["past_key_values.0.key"].shape == (2, 2, 0, 4)
    assert batch.feeds["position_ids"].tolist() == [[0, 1, 0], [0, 1, 2]]
    assert batch.feeds["attention_mask"].tolist() == [[1, 1, 0], [1, 1, 1]]
    assert batch.feeds["use_cache_branch"].tolist() == [False]


def test_a_filled_cache_keeps_its_longer_mask(store):
    model = signature(TOKENS | {"past.0": ("float32", ("batch", 2, "past", 4))})
    data = {"input_ids": [[5], [6]], "attention_mask": np.ones((2, 4)), "past.0": np.ones((2, 2, 3, 4))}
    (batch,) = open_dataset(store, model, data).batches(8)
    assert [feed.shape for feed in batch.feeds.values()] == [(2, 1), (2, 4), (2, 2, 3, 4)]


def test_saved_padding_changes_nothing(store):
    ragged = {"input_ids": [[5, 6, 7], [8]], "label": [[1, 0, 1], [0]]}
    padded = {
        "input_ids": [[5, 6, 7, 0], [8, 0, 0, 0]],
        "attention_mask": [[1, 1, 1, 0], [1, 0, 0, 0]],
        "label": [[1, 0, 1, -100], [0, -100, -100, -100]],
    }
    model = signature(TOKENS)
    first, second = (StoredRows.get(store, store_dataset(store, model, data)) for data in (ragged, padded))
    assert (first.content, first.index) == (second.content, second.index)
    assert next(open_dataset(store, model, ragged).batches(2)).labels.tolist() == [[0, -100, -100], [1, 0, 1]]


@pytest.mark.parametrize("mask", [(), (np.ones((6, 4)),)])
def test_unnamed_token_ids_may_come_with_or_without_their_mask(store, mask):
    dataset = open_dataset(store, signature(TOKENS), (X, *mask, LABELS))
    assert (rows_of(dataset), labels_of(dataset)) == (ROWS, LABELLED)


def test_numbers_saved_as_text_and_a_filtered_data_frame_are_read(store, tmp_path):
    np.savetxt(tmp_path / "a.txt", X)
    assert rows_of(open_dataset(store, DENSE, tmp_path / "a.txt")) == dict(enumerate(X.tolist(), 1))
    frame = pa.table(dict(zip("abcd", X.T, strict=True))).to_pandas().iloc[[0, 3, 1]]
    assert rows_of(open_dataset(store, DENSE, frame)) == dict(enumerate(X[[0, 3, 1]].tolist()))


def test_token_labels_may_be_names(store):
    data = {"input_ids": [[5, 6, 7], [8, 9]], "label": [["O", "B", "O"], ["B", "B"]]}
    (batch,) = open_dataset(store, signature(TOKENS), data, classes=["B", "O"]).batches(2)
    assert batch.labels.tolist() == [[0, 0, -100], [1, 0, 1]]


def test_a_column_is_mapped_to_an_input_of_another_name(store):
    assert rows_of(open_dataset(store, DENSE, {"features": X}, columns={"x": "features"})) == ROWS


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        ({"y": X}, {}, r"no column for the model's input 'x' as float32 \[batch, 4\]. Its columns are 'y'"),
        ({"x": X[:, :3]}, {}, r"row 0, column 'x': its shape is \[3\]. The model takes 'x' as float32 \[batch, 4\]"),
        ({"x": np.where(X == 9, np.nan, X)}, {}, r"row 2, column 'x': it holds NaN at \[1\]"),
        ({"x": X.astype(float) * 1e300}, {}, "does not fit float32"),
        (pa.table({"x": [[1, 2, 3, 4], None]}), {}, "row 1, column 'x': the cell is empty"),
        ({"x": X, "label": LABELS[:2]}, {}, "differ in their number of rows"),
        ({"x": X, "label": LABELS * np.nan}, {}, "column 'label': the label is NaN"),
        ({"x": X}, {"label": "truth"}, "no column 'truth', which --label names"),
        ({"x": X}, {"constants": {"z": 0}}, "the model's inputs are 'x'"),
        ({"x": X[:0]}, {}, "has no rows"),
        (iter([]), {}, "read only once"),
        (7, {}, "holds no samples"),
        (["words"], {}, "It holds text, which the model does not seem to take"),
        pytest.param("a" * 5000, {}, "name too long", id="long"),
        ("s3://bucket/a.npz", {}, "is an address"),
        ("absent.npz", {}, "does not exist"),
        ("absent/*.npz", {}, "matches no file"),
    ],
)
def test_bad_data_is_refused_with_its_cause_and_leaves_nothing(store, data, settings, message):
    with pytest.raises(InputError, match=message):
        open_dataset(store, DENSE, data, **settings)
    assert not list(store.scratch.iterdir())


@pytest.mark.parametrize("name", [name for name in WRITERS if not name.endswith(".jsonl")])
def test_a_truncated_file_is_refused(store, tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:-21])
    with pytest.raises(InputError, match="is damaged"):
        open_dataset(store, DENSE, path)


def test_pickled_arrays_are_never_loaded(store, tmp_path):
    np.save(tmp_path / "a.npy", np.array([X[0], X[1, :2]], object))
    with pytest.raises(InputError, match="pickled"):
        open_dataset(store, DENSE, tmp_path / "a.npy")


def test_a_compressed_archive_is_streamed(store, tmp_path):
    np.savez_compressed(tmp_path / "a.npz", x=np.zeros((128, 1 << 15), np.float32))
    tracemalloc.start()
    try:
        store_dataset(store, signature({"x": ("float32", ("batch", 1 << 15))}), tmp_path / "a.npz")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 << 20
