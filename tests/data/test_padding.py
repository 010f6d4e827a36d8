"""What a mask means, and what padding does, is learned from the source model."""

import json

import numpy as np
import pytest
from support.datasets import open_dataset, rows_of, write_tokenizer
from support.engine import normal
from support.graphs import load, model_of

from calibrant.errors import InputError

# From `mask` to what is added to the attention scores, with the mask's type and how it spells real tokens.
MASKS = {
    "ones keep": ("int64", "on = Cast <to = 9> (mask)  bias = Where (on, nothing, lowest)", lambda real: real * 1),
    "true hides": ("bool", "bias = Where (mask, lowest, nothing)", lambda real: ~real),
    "added": ("float", "bias = Identity (mask)", lambda real: np.where(real, 0, -1e4)),
    "infinite": ("float", "bias = Identity (mask)", lambda real: np.where(real, 0, -np.inf)),
}
ENDS = {
    "each": ("b, t, 8", "y = Identity (mixed)"),
    "last": ("b, 8", "y = Gather <axis = 1> (mixed, last)"),
    "unmasked mean": ("b, 8", "y = ReduceMean <axes = [1], keepdims = 0> (mixed)"),
}
REAL = np.arange(7) < np.array([[3], [7], [5], [2]])
IDS = np.random.default_rng(0).integers(4, 20, REAL.shape) * REAL
RAGGED = [row[row > 0].tolist() for row in IDS]


def attention(store, mask="ones keep", name="attention_mask", end="each", positions=False, length="t"):
    kind, to_bias, _ = MASKS[mask]
    placed = (
        "n = Shape <start = 1> (ids)  p = Slice (places, zero, n)  h = Add (e, p)" if positions else "h = Identity (e)"
    )
    text = f"""g (int64[b, {length}] input_ids, {kind}[b, {length}] {name}) => (float[{ENDS[end][0]}] y) {{
        ids = Identity (input_ids)  mask = Identity ({name})  e = Gather (words, ids)  {placed}  {to_bias}
        keys = Transpose <perm = [0, 2, 1]> (h)  scores = MatMul (h, keys)  wide = Unsqueeze (bias, one)
        masked = Add (scores, wide)  weights = Softmax (masked)  mixed = MatMul (weights, h)  {ENDS[end][1]} }}"""
    constants = {"nothing": 0.0, "lowest": -1e4, "last": -1, "zero": [0], "one": [1]}
    return load(store, model_of(text, words=(20, 8), places=(16, 8), **constants))


def read(store, source, data, **options):
    return open_dataset(store, source, data, source=source, **options)


def tokenizer(folder, **settings):
    write_tokenizer(folder, list("abcdefghijklmnop"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"pad_token": "[PAD]"} | settings))
    return folder


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("name", ["attention_mask", "src_key_padding_mask"])
def test_a_mask_of_any_form_and_name_keeps_the_real_tokens(store, mask, name):
    spell = MASKS[mask][2]
    dataset = read(store, attention(store, mask, name), {"input_ids": IDS, name: spell(REAL)})
    assert rows_of(dataset) == dict(enumerate(RAGGED))
    (batch,) = dataset.batches(4)
    assert np.array_equal(batch.mask, REAL[batch.rows])
    assert np.array_equal(batch.feeds[name].clip(-1e4), spell(batch.mask).clip(-1e4))
    (given,) = dataset.spread_batches(4, 4, as_given=True)
    assert np.array_equal(given.feeds["input_ids"], IDS[given.rows])


@pytest.mark.parametrize("mask", ["ones keep", "true hides", "added"])
@pytest.mark.parametrize("length", ["t", 7])
def test_a_mask_that_is_made_is_spelled_as_the_model_takes_it(store, mask, length):
    (batch,) = read(store, attention(store, mask, length=length), {"input_ids": RAGGED}).batches(4)
    assert np.array_equal(batch.feeds["attention_mask"], MASKS[mask][2](REAL[batch.rows]))
    assert np.array_equal(batch.feeds["input_ids"], IDS[batch.rows])


def test_a_mask_of_the_wrong_polarity_throughout_is_refused(store):
    with pytest.raises(InputError, match="row 0, input 'attention_mask': it hides every token, as only 0 keeps"):
        read(store, attention(store, "true hides"), {"input_ids": IDS, "attention_mask": np.ones_like(REAL)})


def test_two_values_that_hide_nothing_are_no_mask(store):
    text = """g (float[b, t, 4] x, float[b, t] attention_mask) => (float[b, t, 4] y) {
        flag = Unsqueeze (attention_mask, two)  y = Add (x, flag) }"""
    data = {"x": normal(4, 7, 4), "attention_mask": REAL}
    (batch,) = read(store, load(store, model_of(text, two=[2])), data).batches(4)
    assert batch.mask is None
    assert np.array_equal(batch.feeds["x"], data["x"][batch.rows])


@pytest.mark.parametrize(
    ("model", "side", "is_trimmed", "is_masked"),
    [
        ({"end": "last"}, -1, True, True),
        ({"end": "last", "positions": True}, -1, False, True),
        ({"end": "last"}, 1, False, False),
        ({"end": "unmasked mean"}, 1, False, False),
    ],
)
def test_padding_is_trimmed_only_where_that_changes_nothing(store, model, side, is_trimmed, is_masked):
    ids = IDS[:, ::side]
    dataset = read(store, attention(store, **model), {"input_ids": ids, "attention_mask": REAL[:, ::side]})
    assert (len(rows_of(dataset)[0]) == 3) == is_trimmed
    (batch,) = dataset.batches(4)
    assert np.array_equal(batch.feeds["input_ids"], ids[batch.rows])
    assert (batch.mask is not None) == is_masked


def test_rows_that_padding_would_change_are_given_none(store):
    dataset = read(store, attention(store, end="last"), {"input_ids": RAGGED})
    assert [len(batch) for batch in dataset.batches(4)] == [1] * 4


def test_texts_are_padded_on_the_tokenizers_side(store, tmp_path):
    source, folder = attention(store, end="last", positions=True), tokenizer(tmp_path, padding_side="left")
    (batch,) = read(store, source, ["a", "a b c"], beside=folder).batches(2)
    assert batch.feeds["input_ids"].tolist() == [[0, 0, 2, 4, 3], [2, 4, 5, 6, 3]]
    assert batch.mask[0].tolist() == [False, False, True, True, True]


def test_an_end_token_that_also_pads_is_kept_once(store, tmp_path):
    data = {"input_ids": [[2, 4, 3, 3, 3], [2, 4, 5, 6, 3], [3, 3, 2, 5, 3]]}
    dataset = read(store, attention(store), data, beside=tokenizer(tmp_path, pad_token="[SEP]"))
    assert rows_of(dataset) == {0: [2, 4, 3], 1: [2, 4, 5, 6, 3], 2: [2, 5, 3]}


def test_hidden_tokens_that_are_no_padding_are_kept_and_count(store, tmp_path):
    """ColBERT fills a query up with [MASK] under a mask of 0, and reads what comes out there."""
    source, folder = attention(store), tokenizer(tmp_path)
    data = {"input_ids": np.where(REAL, IDS, 1), "attention_mask": REAL}
    padded = data | {"input_ids": IDS}
    for dataset in (read(store, source, data, beside=folder), read(store, source, padded, padded_outputs="read")):
        assert len(rows_of(dataset)[0]) == 7
        assert next(dataset.batches(4)).mask is None
    assert rows_of(read(store, source, data, beside=folder, padded_outputs="unread")) == dict(enumerate(RAGGED))


def test_gaps_in_a_mask_are_no_padding(store):
    """A model that fills in hidden frames is read just there."""
    gaps = np.tile(np.arange(7) % 3 != 1, (4, 1))
    assert next(read(store, attention(store), {"input_ids": IDS, "attention_mask": gaps}).batches(4)).mask is None


def test_passes_are_checked_on_padding_though_the_rows_have_none(store):
    batch = read(store, attention(store, "added"), {"input_ids": IDS[[1, 1], :6]}).padded_batch(2)
    assert batch.feeds["attention_mask"].tolist() == [[0, 0, 0, 0, -1e4, -1e4], [0] * 6]
    assert batch.mask.sum() == 10
