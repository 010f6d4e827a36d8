import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.datasets import open_dataset, rows_of, signature, write_tokenizer
from support.gate import Trial

from calibrant.errors import InputError
from calibrant.evaluate.metrics.entities import entities

NAMES = ["O", "B-LOC", "I-LOC", "B-PER", "I-PER"]
PIECES = {"ann": 3, "##a": 1, "lee": 4, "in": 0, "rome": 1}
TABLE = 9 * np.eye(5, dtype=np.float32)[[0, 0, 0, 0, *PIECES.values()]]
TAGGER = (
    "g (int64[N,S] input_ids, int64[N,S] attention_mask) => (float[N,S,5] logits) { logits = Gather(w, input_ids) }"
)
PORTS = signature({"input_ids": ("int64", ("batch", "n"))}, {"logits": ("float32", ("batch", "n", 5))})
WORDS, TAGS = ["Anna", "Lee", "in", "Rome"], ["B-PER", "I-PER", "O", "B-LOC"]
ALIGNED = ["-100", "B-PER", "-100", "I-PER", "O", "B-LOC", "-100"]


@pytest.fixture
def beside(tmp_path):
    folder = write_tokenizer(tmp_path / "model", PIECES)
    (folder / "config.json").write_text(json.dumps({"id2label": dict(enumerate(NAMES))}))
    return folder


@pytest.fixture
def labels(store, beside):
    def labels(data, metric="entity_f1", **settings):
        return list(
            next(open_dataset(store, PORTS, data, beside=beside, metric=metric, **settings).batches(1)).label(0)
        )

    return labels


@pytest.mark.parametrize(
    "tags", ["B-PER I-PER B-PER O B-LOC", "I-PER I-PER B-PER O I-LOC", "B-PER E-PER S-PER O U-LOC"]
)
def test_all_schemes_give_the_same_entities(tags):
    assert entities(tags.split()) == {("PER", 0, 1), ("PER", 2, 2), ("LOC", 4, 4)}


def test_a_conll_file_is_scored_by_whole_entities_without_being_asked(store, beside, tmp_path):
    sentence = "Anna NNP I-PER\nLee NNP I-PER\n{}Rome NNP I-LOC\n\n"
    path = tmp_path / "valid.txt"
    path.write_text("-DOCSTART- -X- O\n\n" + "".join(sentence.format("in IN O\n" * count) for count in range(16)))
    trial = Trial(store, TAGGER, path, {"w": TABLE}, {"beside": beside})
    without_surnames = TABLE[[0, 1, 2, 3, 4, 5, 0, 7, 8]]
    result = trial.accuracy(w=without_surnames).metric
    assert (result.name, result.base, result.other) == ("entity_f1", 1, 0.5)
    assert result.loses_more_than(0.01)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rows.jsonl", json.dumps({"id": "0", "tokens": WORDS, "pos_tags": [1, 2, 3, 4], "ner_tags": TAGS})),
        ("rows.csv", f'words,labels\n"{WORDS}","{TAGS}"\n'),
        ("rows.csv", f"tokens,ner_tags\n{np.array(WORDS)},{' '.join(TAGS)}\n"),
        ("rows.conll", "# id = 1\n" + "".join(f"{word}\t{tag}\r\n" for word, tag in zip(WORDS, TAGS, strict=True))),
    ],
)
def test_a_words_tag_is_on_its_first_token(labels, tmp_path, name, content):
    (path := tmp_path / name).write_text(content)
    assert labels(path) == ALIGNED
    assert labels(path, "token_accuracy") == [-100, 3, -100, 4, 0, 1, -100]
    assert labels(path, max_length=5) == [*ALIGNED[:4], "-100"]


def test_numbered_tags_are_used_only_where_something_names_them(store, beside, labels, tmp_path):
    order = ["O", "B-PER", "I-PER", "B-LOC"]
    table = pa.table({"tokens": [WORDS], "ner_tags": [[1, 2, 0, 3]]})
    with pytest.raises(InputError, match="nothing names the tag 1"):
        labels(table)
    unasked = open_dataset(store, PORTS, table, beside=beside)
    assert not unasked.has_labels and "reading.tags" in unasked.notes[0]
    assert labels(table, tags=order) == ALIGNED
    assert labels(table, tags="model")[1] == "B-LOC"
    described = json.dumps({"info": {"features": {"ner_tags": {"feature": {"names": order}}}}})
    pq.write_table(table.replace_schema_metadata({"huggingface": described}), tmp_path / "rows.parquet")
    assert labels(tmp_path / "rows.parquet") == ALIGNED


@pytest.mark.parametrize(
    ("tags", "message"), [(TAGS[:3], "3 tags for 4 words"), (["B-PERSON"] * 4, "none of the model")]
)
def test_tags_that_do_not_fit_are_refused(labels, tags, message):
    with pytest.raises(InputError, match=f"row 0, column 'ner_tags': .*{message}"):
        labels(pa.table({"tokens": [WORDS], "ner_tags": [tags]}))


def test_a_text_comes_before_words_whose_tags_nobody_reads(store, beside):
    table = pa.table({"text": ["in Rome"], "words": [WORDS], "tags": [TAGS]})
    assert rows_of(open_dataset(store, PORTS, table, beside=beside, metric="none")) == {0: [2, 7, 8, 3]}
    untagged = open_dataset(store, PORTS, table.drop_columns("text"), beside=beside, metric="none")
    assert rows_of(untagged) == {0: [2, 4, 5, 6, 7, 8, 3]}
