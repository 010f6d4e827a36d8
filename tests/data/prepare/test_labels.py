import json

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from support.datasets import labels_of, open_dataset, signature, store_dataset

from calibrant.config.metrics import METRICS, MetricSpec
from calibrant.data.dataset import Dataset
from calibrant.errors import InputError

MODEL = signature({"x": ("float32", ("N", 1))})
X = [[0.0], [1.0], [2.0]]
RAGGED = {
    "text": ["a caf\u00e9", "12", "[noise] and more"],
    "tags": [["B-PER", "O"], [], ["O"]],
    "boxes": [[], [[0, 0, 4, 4.5, 1], [1, 1, 2, 2, 0]], [[3, 3, 5, 5, 2]]],
}


@pytest.fixture(autouse=True)
def a_metric_for_each_kind(monkeypatch):
    for kind in RAGGED:
        monkeypatch.setitem(METRICS, kind, MetricSpec("", kind, columns=("truth",)))


@pytest.mark.parametrize("form", ["memory", "jsonl", "parquet", "csv"])
@pytest.mark.parametrize("kind", RAGGED)
def test_ragged_labels_come_back_whole_and_share_a_batch(store, tmp_path, kind, form):
    data, path = {"x": X, "truth": RAGGED[kind]}, tmp_path / f"rows.{form}"
    if form == "jsonl":
        path.write_text("\n".join(map(json.dumps, pa.table(data).to_pylist())))
    elif form == "parquet":
        pq.write_table(pa.table(data), path)
    elif form == "csv":
        cells = RAGGED[kind] if kind == "text" else list(map(json.dumps, RAGGED[kind]))
        pa.csv.write_csv(pa.table({"x": [0, 1, 2], "truth": cells}), path)
    (batch,) = open_dataset(store, MODEL, data if form == "memory" else path, metric=kind).batches(8)
    labels = [batch.label(row) for row in batch.rows.argsort()]
    if kind == "boxes":
        assert [boxes.shape for boxes in labels] == [(0, 5), (2, 5), (1, 5)]
        labels = [boxes.tolist() for boxes in labels]
    assert labels == RAGGED[kind]


def test_a_text_as_long_as_its_tokens_is_not_cut_with_their_padding(store):
    model = signature({"input_ids": ("int64", ("N", "S")), "attention_mask": ("int64", ("N", "S"))})
    data = {"input_ids": [[5, 6, 0, 0]], "attention_mask": [[1, 1, 0, 0]], "label": ["ab"]}
    assert next(open_dataset(store, model, data, metric="text").batches(1)).label(0) == "ab"


@pytest.mark.parametrize("cell", ["3 0", [3, 0], np.array([3, 0])])
def test_tags_may_be_numbers_or_have_spaces_between_them(store, cell):
    dataset = open_dataset(store, MODEL, {"x": X[:1], "label": [cell]}, metric="tags")
    assert next(dataset.batches(1)).label(0) == ["3", "0"]


@pytest.mark.parametrize(
    ("kind", "cell", "message"),
    [
        ("text", ["a"], "not a text"),
        ("tags", '["O"', "not a list of tags"),
        ("tags", {"O": 1}, "not a list of tags"),
        ("boxes", [[1, 2, 3]], "not a list of boxes"),
        ("boxes", [[1, 2, 3, np.nan, 0]], "not a list of boxes"),
    ],
)
def test_a_label_of_another_kind_is_refused(store, kind, cell, message):
    with pytest.raises(InputError, match=f"row 0, column 'label': .*{message}"):
        store_dataset(store, MODEL, {"x": X[:1], "label": [cell]}, metric=kind)


def test_rows_stored_before_there_were_ragged_labels_open(store):
    document = json.loads(store.path(store_dataset(store, MODEL, {"x": X, "label": [2, 0, 1]})).read_bytes())
    del document["ragged_labels"]
    assert labels_of(Dataset(store, store.put_bytes(json.dumps(document).encode(), ".json"))) == {0: 2, 1: 0, 2: 1}
