import numpy as np
import pyarrow as pa
import pytest
from support.datasets import store_dataset, write_tokenizer
from support.gate import Trial, put_text

from calibrant.config.reading import SplitOptions
from calibrant.data.dataset import Dataset
from calibrant.data.split import Splits, split_data
from calibrant.errors import InputError

COUNT = 40
WORDS = ["best", "good", "bad", *(f"q{at}" for at in range(COUNT)), *(f"p{at}" for at in range(COUNT))]
SUMMED = """g (int64[N,S] input_ids, int64[N,S] attention_mask) => (float[N,%d] y) {
    axis = Constant<value_ints=[1]>() each = Gather(w, input_ids) y = ReduceSum<keepdims=0>(each, axis) }"""
QUERIES = [f"q{at}" for at in range(COUNT)]
FORMS = {
    "flat": [{"query": q, "passage": p, "label": int(p == "good")} for q in QUERIES for p in ("best", "good", "bad")],
    "lists": [{"query": q, "positive": ["good"], "negative": ["best", "bad"]} for q in QUERIES],
    "triplets": [{"anchor": q, "positive": "good", "negative": p} for q in QUERIES for p in ("best", "bad")],
    "ms marco": [
        {"query": q, "passages": {"passage_text": ["best", "good", "bad"], "is_selected": [0, 1, 0]}} for q in QUERIES
    ],
}


def scores(*first):
    return np.array([0, 0, 0, 0, *first, *[0] * 2 * COUNT], np.float32)[:, None]


@pytest.fixture
def ranked(store, tmp_path):
    def ranked(rows, metric, table):
        reading = {"metric": metric, "beside": write_tokenizer(tmp_path, WORDS)}
        return Trial(store, SUMMED % table.shape[1], pa.Table.from_pylist(rows), {"w": table}, reading, metric=metric)

    return ranked


@pytest.mark.parametrize("form", FORMS)
def test_a_cross_encoder_ranks_each_querys_passages_and_ties_count_against_it(ranked, form):
    result = ranked(FORMS[form], "mrr", scores(3, 2, 1)).accuracy(w=scores(2, 2, 2)).metric
    assert (result.name, result.rows) == ("mrr10", COUNT)
    assert (result.base, result.other) == pytest.approx((1 / 2, 1 / 3))


def test_ndcg_weighs_grades_down_to_its_depth(ranked):
    rows = [{"query": q, "passages": ["best", "good", "bad"], "labels": [3, 1, 0]} for q in QUERIES]
    result = ranked(rows, "ndcg@2", scores(3, 2, 1)).accuracy(w=scores(1, 2, 3)).metric
    assert (result.base, result.other) == pytest.approx((1, (1 / np.log2(3)) / (3 + 1 / np.log2(3))))


def test_without_negatives_an_embedding_model_searches_all_passages(ranked):
    eye = np.eye(COUNT, dtype=np.float32)
    table = np.concatenate([np.zeros((7, COUNT), np.float32), eye, eye])
    astray = table.copy()
    astray[7 : 7 + COUNT] += 2 * np.roll(eye, 1, axis=1)
    result = ranked([{"query": q, "passage": f"p{q[1:]}"} for q in QUERIES], "mrr", table).accuracy(w=astray).metric
    assert (result.base, result.other) == (1, 0.5)


def test_a_cross_encoder_needs_passages_that_are_not_relevant(ranked):
    with pytest.raises(InputError, match="both relevant passages"):
        ranked([{"query": q, "positive": "good"} for q in QUERIES], "mrr", scores(3, 2, 1))


def test_a_querys_rows_stay_in_one_split_even_under_a_cap(store, tmp_path):
    model = put_text(store, SUMMED % 1, w=scores(3, 2, 1))
    reading = {"metric": "mrr", "beside": write_tokenizer(tmp_path, WORDS)}
    data = store_dataset(store, model, pa.Table.from_pylist(FORMS["flat"]), **reading)
    options = SplitOptions(max_held_out_rows=32)
    splits = Splits.get(store, split_data(store, data=data, evaluation=None, options=options))
    parts = [next(Dataset(store, part).batches(999)) for part in (splits.statistics, splits.choosing, splits.gate)]
    assert [set(np.unique(part.groups, return_counts=True)[1]) for part in parts] == [{3}] * 3
    assert (len(parts[2]), sum(len(set(part.groups)) for part in parts)) == (33, COUNT)
    few = store_dataset(store, model, pa.Table.from_pylist(FORMS["flat"][:30]), **reading)
    with pytest.raises(InputError, match=r"16 queries .* there are 10"):
        split_data(store, data=few, evaluation=None, options=options)
