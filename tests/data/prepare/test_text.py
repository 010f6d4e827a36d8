import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.datasets import labels_of, open_dataset, rows_of, signature, write_tokenizer

from calibrant.config.reading import ReadOptions
from calibrant.data.load import data_digest
from calibrant.errors import InputError

WORDS = ["good", "bad", "film", ",", '"', "cafe", ";"]
GOOD, BAD, FILM, COMMA, QUOTE, CAFE, SEMICOLON = range(4, 11)
TOKENS = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), ("int64", ("batch", "seq")))
CLASSIFIER = signature(TOKENS, {"logits": ("float32", ("batch", 2))})
EMBEDDER = signature(TOKENS, {"hidden": ("float32", ("batch", "seq", 4))})
LANGUAGE_MODEL = signature(TOKENS, {"logits": ("float32", ("batch", "seq", 11))})
EXPECTED = [([2, GOOD, COMMA, FILM, 3], 1), ([2, BAD, CAFE, 3], 0)]
PAIRS = "sentence1,sentence2,score\ngood,good film,4.5\nbad,film,1\n"


@pytest.fixture
def folder(tmp_path):
    return write_tokenizer(tmp_path / "model", WORDS)


@pytest.fixture
def read(store, folder, tmp_path):
    def read(name, content, model=CLASSIFIER, **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return open_dataset(store, model, path, beside=folder, **options)

    return read


def labelled(dataset):
    ids, labels = rows_of(dataset), labels_of(dataset)
    return [(ids[row], labels[row]) for row in sorted(ids)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", 'text,label\n"good, film",1\nbad café,0\n'),
        ("windows.CSV", '\ufefftext,label\r\n"good, film",1\r\nbad café,0'),
        ("old-mac.csv", 'text,label\r"good, film",1\rbad café,0\r'),
        ("semicolons.csv", "sep=;\nTEXT ;Label\ngood, film;1,0\nbad café;0\n"),
        ("titled.csv", 'Reviews, by month,\n,,\nid,Sentence,label\n7,"good, film",1\n,,\n\n8,bad café,0\n'),
        ("joined.csv", 'text,label\n"good,\nfilm",1\n\ufefftext,label\nbad café,0\n'),
        ("only-text.csv", ',review_id,review,label\n0,a1,"good, film",TRUE\n1,b2,bad café,FALSE\n'),
        ("tabs.csv", "text\tlabel\ngood, film\t1\nbad café\t0\n"),
        ("glue.tsv", "sentence\tlabel\ngood, film \t1\nbad café \t0\n"),
        ("quoted.tsv", '"text"\t"label"\n"good,\nfilm"\t1\n"bad café"\t0\n'),
        ("rows.jsonl", '{"Text": "good, film", "label": 1}\n\n{"label": "0", "Text": "bad caf\\u00e9", "x": 1}\n'),
        ("rows.json", '{"text": "good, film", "label": 1}\n{"text": "bad café", "label": 0}\n'),
        ("list.json", '[\n{"text": "good, film", "label": 1},\n{"text": "bad café", "label": 0}\n]'),
        ("packed.csv.gz", gzip.compress('text,label\n"good, film",1\nbad café,0\n'.encode(), mtime=0)),
    ],
)
def test_files_as_people_save_them_give_the_same_rows(read, name, content):
    assert labelled(read(name, content)) == EXPECTED


def test_parquet_and_objects_in_memory_give_the_same_rows(store, folder, tmp_path):
    columns = {"text": ["good, film", "bad café"], "label": [1, 0]}
    table = pa.table(columns)
    pq.write_table(table, tmp_path / "rows.parquet")
    pairs = list(zip(*columns.values(), strict=True))
    for data in (tmp_path / "rows.parquet", columns, table, table.to_pandas(), table.to_pylist(), iter(pairs)):
        assert labelled(open_dataset(store, CLASSIFIER, data, beside=folder)) == EXPECTED


def test_a_list_of_texts_is_numbered_by_its_places(store, folder):
    dataset = open_dataset(store, CLASSIFIER, ["good", "", "bad"], beside=folder)
    assert rows_of(dataset) == {0: [2, GOOD, 3], 2: [2, BAD, 3]}


def test_lines_keep_their_numbers_and_are_padded_under_a_mask(read):
    dataset = read("lines.txt", "good film\n\n  \nbad\n")
    (batch,) = dataset.batches(8)
    assert batch.rows.tolist() == [4, 1]
    assert batch.feeds["input_ids"].tolist() == [[2, BAD, 3, 0], [2, GOOD, FILM, 3]]
    assert batch.mask.tolist() == [[True, True, True, False], [True] * 4]
    assert dataset.place(batch.keys[0]) == "lines.txt line 4"


def test_quotation_marks_in_a_tsv_need_not_be_closed(read):
    dataset = read("glue.tsv", 'sentence\tlabel\n"good\t1\nbad"\t0\n')
    assert labelled(dataset) == [([2, QUOTE, GOOD, 3], 1), ([2, BAD, QUOTE, 3], 0)]


def test_one_column_may_hold_separators(read):
    assert rows_of(read("one.csv", "Title\n\ntext\ngood, film\nbad; film\n")) == {
        4: [2, GOOD, COMMA, FILM, 3],
        5: [2, BAD, SEMICOLON, FILM, 3],
    }


def test_a_file_without_a_header_keeps_its_first_row(read):
    assert labelled(read("bare.tsv", "good, film\t1\nbad café\t0\n", label="column 2")) == EXPECTED


def test_another_encoding_is_named_and_not_guessed(read):
    content = 'text,label\n"good, film",1\nbad café,0\n'.encode("cp1252")
    with pytest.raises(InputError, match=r"line 3 is not UTF-8.*reading\.encoding"):
        read("old.csv", content)
    assert labelled(read("old.csv", content, encoding="cp1252")) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\ngood,1\n,0\n", r"a\.csv line 3, column 'text': the cell is empty. The model takes text"),
        ("a.csv", "text,label\ngood,1\nbad,\n", r"line 3, column 'label': its label is missing"),
        ("a.csv", "text,label\ngood,1\nbad,N/A\n", r"line 3, column 'label': the label 'N/A' is not a number"),
        ("a.csv", "text,label\ngood,N/A\nbad,1\n", r"line 2, column 'label': the label 'N/A' is not a number"),
        ("a.csv", "text,label\ngood,1\nTotal,7\n", "line 3, column 'label': the label is 7, but the model has only 2"),
        ("a.csv", "text,label\n,1\n,0\n", "line 2, column 'text': the cell is empty"),
        ("a.csv", "text,label\ngood,1\nbad, film,0\n", "line 3 has 3 cells, but the header has 2"),
        ("a.csv", 'text,label\n"good,1\nbad,0\n', "line 2 cannot be read"),
        ("a.csv", "text,text\ngood,bad\n", "several columns called 'text'"),
        ("a.csv", "a,b,c\ngood film,bad,film\n", r"several columns of text: 'a', 'b', 'c'.*reading\.text"),
        ("a.csv", "a,b\n1,2\n", r"no column for the model's input 'input_ids' as int64 \[batch, seq\]"),
        ("a.csv", "text,label\n", "has no rows"),
        ("a.csv", "", "has no rows"),
        ("a.txt", "\n\n", "has no rows"),
        ("a.txt", "good".encode("utf-16-le"), "line 1 is not UTF-8"),
        ("a.txt.gz", b"good", "no gzip file"),
        ("a.jsonl", '{"text": "good"}\n{"text": \n', "line 2, character 9 is not JSON"),
        ("a.jsonl", '{"text": "good"}\n{"Text": "bad"}\n', "line 2, column 'text': the cell is empty"),
        ("a.jsonl", '{"text": "good"}\n{"text": "\\ud800"}\n', "line 2, column 'text': it cannot be tokenized"),
        pytest.param("a.jsonl", "[" * 100_000, "nests too deeply", id="deep"),
        ("a.xlsx", "PK", "no known format"),
    ],
)
def test_errors_name_the_place_and_the_cause(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(name, content)


def test_a_pair_needs_the_metric_or_the_job_to_say_how_it_is_read(read):
    with pytest.raises(InputError, match=r"reading\.pairs=separate.*reading\.pairs=joint"):
        read("pairs.csv", PAIRS, EMBEDDER)
    assert len(read("pairs.csv", PAIRS, EMBEDDER, text="sentence2")) == 2


def test_spearman_embeds_each_sentence_by_itself(read):
    (batch,) = read("pairs.csv", PAIRS, EMBEDDER, metric="spearman").batches(8)
    found = sorted(zip(batch.pairs.tolist(), batch.labels.tolist(), batch.mask.sum(1).tolist(), strict=True))
    assert found == [(0, 4.5, 3), (0, 4.5, 4), (2, 1, 3), (2, 1, 3)]


@pytest.mark.parametrize("settings", [{"pairs": "joint"}, {"metric": "spearman"}, {"metric": "accuracy"}])
def test_a_cross_encoder_reads_a_pair_as_one_input(read, settings):
    dataset = read("pairs.csv", PAIRS, signature(TOKENS, {"score": ("float32", ("batch", 1))}), **settings)
    assert rows_of(dataset)[2] == [2, GOOD, 3, GOOD, FILM, 3]
    assert rows_of(dataset, "token_type_ids")[2] == [0, 0, 0, 1, 1, 1]


def test_long_texts_are_truncated_to_the_models_limit(read, folder):
    assert rows_of(read("a.txt", "good bad film", max_length=4)) == {1: [2, GOOD, BAD, 3]}
    assert len(rows_of(read("a.txt", "good " * 600))[1]) == 512
    (folder / "config.json").write_text('{"max_position_embeddings": 20}')
    assert len(rows_of(read("a.txt", "good " * 600))[1]) == 20


@pytest.mark.parametrize("names", [["input_ids"], ["input_ids", "attention_mask"]])
def test_a_fixed_length_is_padded_and_truncated_to(read, names):
    model = signature(dict.fromkeys(names, ("int32", (1, 5))))
    assert rows_of(read("a.txt", "good\nbad bad bad bad", model)) == {1: [2, GOOD, 3, 0, 0], 2: [2, BAD, BAD, BAD, 3]}


def test_a_language_model_reads_running_text_in_windows(read):
    text = "good bad\n\nfilm film\ngood good bad\n"
    windows = rows_of(read("book.txt", text, LANGUAGE_MODEL, max_length=5))
    assert windows == {1: [2, GOOD, BAD, FILM, 3], 3: [2, FILM, GOOD, GOOD, 3]}
    assert len(read("book.txt", text, LANGUAGE_MODEL, windows=False)) == 3
    with pytest.raises(InputError, match="shorter than one window"):
        read("book.txt", text, LANGUAGE_MODEL)


def test_the_tokenizer_is_beside_the_model_or_named(store, folder, tmp_path):
    with pytest.raises(InputError, match=r"no tokenizer\.json beside the model"):
        open_dataset(store, CLASSIFIER, ["good"], beside=tmp_path)
    for named in (folder, folder / "tokenizer.json"):
        assert rows_of(open_dataset(store, CLASSIFIER, ["good"], tokenizer=str(named))) == {0: [2, GOOD, 3]}
    (folder / "tokenizer.json").write_text("{")
    with pytest.raises(InputError, match="is damaged"):
        open_dataset(store, CLASSIFIER, ["good"], beside=folder)


def test_padding_without_a_mask_is_found_with_the_tokenizer(store, folder):
    dataset = open_dataset(store, CLASSIFIER, {"input_ids": np.array([[2, GOOD, 3, 0, 0]])}, beside=folder)
    assert rows_of(dataset) == {0: [2, GOOD, 3]}


NAMED = "text,label\ngood,Positive\nbad,negative\nfilm, positive\n"


def test_class_names_come_from_the_job_or_the_models_config(read, folder):
    assert labels_of(read("a.csv", NAMED, classes=["positive", "negative"])) == {2: 0, 3: 1, 4: 0}
    (folder / "config.json").write_text(json.dumps({"id2label": {"0": "NEGATIVE", "1": "upbeat, positive"}}))
    dataset = read("a.csv", NAMED)
    assert (labels_of(dataset), dataset.notes) == ({2: 1, 3: 0, 4: 1}, ())


def test_class_names_are_else_numbered_alphabetically_and_that_is_said(read, folder):
    (folder / "config.json").write_text(json.dumps({"id2label": {"0": "LABEL_0", "1": "LABEL_1"}}))
    dataset = read("a.csv", NAMED)
    assert labels_of(dataset) == {2: 1, 3: 0, 4: 1}
    assert "alphabetical" in dataset.notes[0]


def test_unknown_class_names_are_an_error_only_where_labels_were_asked_for(read):
    content = NAMED + "film film,neutral\n"
    dataset = read("a.csv", content)
    assert (len(dataset), dataset.has_labels, len(next(dataset.batches(8)))) == (4, False, 4)
    assert "labels were not used" in dataset.notes[0]
    with pytest.raises(InputError, match="line 5, column 'label': the label 'neutral' is none of the model's classes"):
        read("a.csv", content, classes=["negative", "positive"])


def test_the_digest_follows_the_content_of_the_data_and_of_its_companions(folder, tmp_path):
    path = tmp_path / "rows.csv"

    def digest():
        return data_digest(path, model=str(folder / "model.onnx"), options=ReadOptions())

    path.write_text(NAMED)
    seen = [digest()]
    path.write_text(NAMED)
    assert digest() == seen[0]
    for change in (
        lambda: path.write_text(NAMED.replace("bad", "dab")),
        lambda: write_tokenizer(folder, WORDS[::-1]),
        lambda: (folder / "tokenizer_config.json").write_text('{"model_max_length": 8}'),
        lambda: (folder / "config.json").write_text("{}"),
    ):
        change()
        assert digest() not in seen
        seen.append(digest())
