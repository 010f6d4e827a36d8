import numpy as np
import pytest
from support.datasets import open_dataset, signature, store_splits

from calibrant.data.dataset import Dataset
from calibrant.errors import InputError

MODEL = signature({"x": ("float32", ("batch", 1))})


def rows(*bounds):
    return np.arange(*bounds, dtype=np.float32)[:, None]


def values(dataset, size=64, **settings):
    return [int(value) for batch in dataset.batches(size, **settings) for value in batch.feeds["x"][:, 0]]


def split(store, data, evaluation=None):
    splits = store_splits(store, MODEL, data, evaluation)
    parts = (splits.statistics, splits.choosing, splits.gate)
    return [set(values(Dataset(store, part))) for part in parts], " ".join(splits.notes)


def test_every_row_is_in_one_split_and_duplicates_stay_together(store):
    parts, notes = split(store, np.concatenate([rows(300), rows(100)]))
    assert sorted(value for part in parts for value in part) == list(range(300))
    assert [round(len(part) / 300 * 4) for part in parts] == [2, 1, 1]
    assert not notes


def test_a_row_keeps_its_split_as_the_data_grows(store):
    before, after = split(store, rows(200))[0], split(store, rows(600))[0]
    assert all(old <= new for old, new in zip(before, after, strict=True))


def test_batches_do_not_depend_on_the_order_of_the_file(store):
    assert values(open_dataset(store, MODEL, rows(50))) == values(open_dataset(store, MODEL, rows(50)[::-1]))


def test_shards_cover_the_rows_once(store):
    dataset = open_dataset(store, MODEL, rows(50))
    assert sorted(value for at in range(3) for value in values(dataset, 4, shard=(at, 3))) == list(range(50))
    assert len(values(dataset, limit=10)) == 10


def test_the_gate_gets_sixteen_rows_of_few(store):
    (statistics, choosing, gate), notes = split(store, rows(20))
    assert len(gate) == 16
    assert statistics | choosing == set(range(20)) - gate
    assert "Only 4 distinct rows" in notes


@pytest.mark.parametrize("evaluation", [rows(90, 130), rows(5, 130), rows(100)])
def test_the_gate_never_sees_a_calibration_row(store, evaluation):
    (statistics, choosing, gate), notes = split(store, rows(100), evaluation)
    assert len(gate) >= 16
    assert len(statistics | choosing) >= 32
    assert gate.isdisjoint(statistics | choosing)
    assert "are also calibration rows" in notes


@pytest.mark.parametrize(
    ("data", "evaluation", "message"),
    [
        (rows(16), None, "The data has too few rows: 16"),
        (np.ones((100, 1)), None, "100, all the same"),
        (rows(100), rows(200, 210), "The evaluation data has too few rows: 10"),
    ],
)
def test_too_few_rows_are_refused(store, data, evaluation, message):
    with pytest.raises(InputError, match=message):
        split(store, data, evaluation)
