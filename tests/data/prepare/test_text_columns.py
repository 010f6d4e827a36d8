import json
import traceback

import pytest
from support.datasets import open_dataset, rows_of, signature, write_tokenizer

from calibrant.errors import InputError, explain, hiding_credentials

GOOD, BAD, FILM = 4, 5, 6
TOKENS = dict.fromkeys(("input_ids", "attention_mask"), ("int64", ("batch", "seq")))
RERANKER, CLASSIFIER = (signature(TOKENS, {"logits": ("float32", ("batch", width))}) for width in (1, 2))


@pytest.fixture
def read(store, tmp_path):
    write_tokenizer(tmp_path, ["good", "bad", "film"])

    def read(model, *rows, **options):
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return open_dataset(store, model, tmp_path / "rows.jsonl", beside=tmp_path, **options)

    return read


@pytest.mark.parametrize("second", ["text", "passage", "document"])
def test_a_reranker_reads_its_query_first(read, second):
    assert rows_of(read(RERANKER, {second: "bad film", "query": "good"})) == {1: [2, GOOD, 3, BAD, FILM, 3]}


@pytest.mark.parametrize(
    ("model", "row", "metric", "fix"),
    [
        (CLASSIFIER, {"query": "good", "text": "film"}, "auto", {"pairs": "joint"}),
        (CLASSIFIER, {"title": "good film", "text": "film"}, "accuracy", {"text": ["title", "text"]}),
        (RERANKER, {"title": "很好的电影", "text": "film"}, "auto", {"text": ["title", "text"]}),
        (RERANKER, {"query": "good", "positive": ["good film"]}, "auto", {"text": "query"}),
    ],
)
def test_prose_that_would_be_dropped_is_asked_about(read, model, row, metric, fix):
    with pytest.raises(InputError, match=rf"reading\.{next(iter(fix))}="):
        read(model, row, metric=metric)
    assert len(read(model, row, metric=metric, **fix)) == 1


def test_remarks_on_a_text_are_not_its_partner(read):
    row = {"text": "good", "lang": "en", "at": "2020-01-01 10:00", "label_text": "very good", "tags": ["a", "b"]}
    assert rows_of(read(CLASSIFIER, row)) == {1: [2, GOOD, 3]}


def test_a_tokenizer_may_truncate_on_the_left(read, tmp_path):
    (tmp_path / "tokenizer_config.json").write_text('{"truncation_side": "left"}')
    assert rows_of(read(CLASSIFIER, {"text": "good bad film"}, max_length=4)) == {1: [2, BAD, FILM, 3]}


def test_a_constant_is_advised_only_for_a_setting(read):
    masked = signature({"x": ("float32", ("n", "t", 1)), "attention_mask": ("int64", ("n", "t"))})
    for model in (CLASSIFIER, masked):
        with pytest.raises(InputError, match=r"reading\.columns") as caught:
            read(model, {"x": [[1]]})
        assert "constants" not in str(caught.value)
    with pytest.raises(InputError, match=r"reading\.constants\.rate=VALUE"):
        read(signature({"x": ("float32", ("n", 1)), "rate": ("int64", ())}), {"x": [1]})


@pytest.mark.parametrize("cell", ["secret", "a patient's secret", "'both' \"kinds\" secret \\", "input 'secret'"])
def test_a_bad_cell_is_quoted_to_the_user_and_to_no_server(read, cell):
    rows = {"text": "good", "label": 1}, {"text": "bad", "label": cell}
    with pytest.raises(InputError, match="secret") as caught:
        read(CLASSIFIER, *rows)
    assert "secret" in explain(caught.value, quoting_data=True)
    with pytest.raises(InputError, match=r"column 'label': the label \.\.\. is not") as logged, hiding_credentials():
        raise caught.value
    assert "secret" not in explain(caught.value) + "".join(traceback.format_exception(logged.value))
    (note,) = read(CLASSIFIER, rows[1]).notes
    assert "labels were not used" in note and "secret" not in note
