import numpy as np
import onnx
import pandas as pd
import pytest
from support.datasets import open_dataset, rows_of, signature, store_splits

from calibrant.config.loading import load_job
from calibrant.errors import InputError

X = np.arange(160).reshape(40, 4) + 0.5
FRAME = pd.DataFrame(X, columns=list("abcd"))
DENSE = signature({"x": ("float32", ("batch", 4))})


def values(dataset):
    return sorted(row for batch in dataset.batches(64) for row in batch.feeds["x"].tolist())


def pipeline(first):
    return onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17, "ai.onnx.ml" : 1]>
        g (float[batch, 4] x) => (float[batch, 4] y) {{ same = Identity(x)  y = {first}(same) }}
    """)


@pytest.mark.parametrize("name", ["id", "Unnamed: 0", "index", "customer_id", "PassengerId"])
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_column_that_numbers_the_rows_is_no_feature(store, tmp_path, name, suffix):
    getattr(FRAME.reset_index(names=name), f"to_{suffix}")(path := tmp_path / f"a.{suffix}")
    assert values(open_dataset(store, DENSE, path)) == X.tolist()


def test_an_id_never_stands_in_for_a_missing_feature(store):
    with pytest.raises(InputError, match=r"has 3 columns of values.*reading\.columns\.x=\["):
        open_dataset(store, DENSE, FRAME.rename(columns={"a": "id"}))
    assert values(open_dataset(store, DENSE, FRAME.rename(columns={"a": "shop_id"}))) == X.tolist()


def test_the_job_may_list_an_inputs_columns(store, tmp_path):
    frame = FRAME.assign(extra=1).rename(columns={"d": "0"})
    with pytest.raises(InputError, match=r"has 5 columns of values.*--label"):
        open_dataset(store, DENSE, frame)
    (job := tmp_path / "job.yaml").write_text("model: m.onnx\ndata: a.csv\nreading.columns.x: [0, c, b, a]\n")
    assert values(open_dataset(store, DENSE, frame, columns=load_job(job).reading.columns)) == X[:, ::-1].tolist()


def test_shards_are_joined_by_their_columns_names(store, tmp_path):
    (folder := tmp_path / "shards").mkdir()
    shards = [FRAME[:20], FRAME[20:][list("dcba")].rename(columns=str.upper)]
    for at, shard in enumerate(shards):
        shard.to_csv(folder / f"{at}.csv", index=False)
    for data in (folder, shards):
        assert values(open_dataset(store, DENSE, data)) == X.tolist()
    with pytest.raises(InputError, match="in different orders"):
        store_splits(store, DENSE, *shards)
    FRAME.rename(columns={"a": "z"}).to_csv(folder / "2.csv", index=False)
    with pytest.raises(InputError, match=r"2\.csv has the columns 'z', 'b'"):
        open_dataset(store, DENSE, folder)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "a,b,c,d\n1,,3,NA\n"),
        ("a.csv", 'x\n"[1, nan, 3, null]"\n'),
        ("a.jsonl", '{"a": 1, "b": null, "c": 3, "d": NaN}'),
        ("a.jsonl", '{"x": [1, null, 3, null]}'),
    ],
)
def test_cells_may_be_empty_only_where_the_model_fills_them(store, tmp_path, name, content):
    (path := tmp_path / name).write_text(content)
    imputer = "ai.onnx.ml.Imputer<imputed_value_floats = [7.0], replaced_value_float = {}>"
    (row,) = rows_of(open_dataset(store, pipeline(imputer.format("nan")), path)).values()
    np.testing.assert_array_equal(row, [1, np.nan, 3, np.nan])
    for other in ("Relu", imputer.format("-1.0")):
        with pytest.raises(InputError, match=r"line \d, column '[bx]'"):
            open_dataset(store, pipeline(other), path)
