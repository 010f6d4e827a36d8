import json

import numpy as np
import pytest
import soundfile
from support.datasets import open_dataset, signature, write_tokenizer
from support.gate import Trial

from calibrant.data.generation.loop import TOKENS
from calibrant.errors import InputError
from calibrant.evaluate.metrics.error_rates import WordErrorRate, normal_words
from calibrant.evaluate.metrics.scorer import MetricChoice
from calibrant.evaluate.outputs import OutputLayout

CTC = "g (int64[N,S] frames) => (float[N,S,6] logits) { logits = Gather(w, frames) }"
SYMBOLS = "_|ABCD"
RIGHT = 9 * np.eye(6, dtype=np.float32)
HEARS_D_AS_C = RIGHT[[0, 1, 2, 3, 4, 4]]
WAVE = signature({"input_values": ("float32", ("batch", "samples"))})


@pytest.fixture
def heard(store, tmp_path):
    (tmp_path / "vocab.json").write_text(json.dumps(dict(zip(["<pad>", *SYMBOLS[1:]], range(6), strict=True))))

    def heard(rows, metric="wer"):
        frames = [[SYMBOLS.index(symbol) for symbol in path] + [0] * at for at, (path, _) in enumerate(rows)]
        columns = {"frames": frames, "transcription": [said for _, said in rows]}
        return Trial(store, CTC, columns, {"w": RIGHT}, {"metric": metric, "beside": tmp_path}, metric=metric)

    return heard


@pytest.mark.parametrize(("metric", "base", "other"), [("wer", 1 / 3, 2 / 3), ("cer", 2 / 7, 3 / 7)])
def test_repeats_collapse_unless_a_blank_parts_them(heard, metric, base, other):
    result = heard([("AA_AB||_DD", "Aab, d b.")] * 16, metric).accuracy(w=HEARS_D_AS_C).metric
    assert (result.base, result.other) == pytest.approx((base, other))


def test_the_loss_is_a_share_of_the_words_that_fp32_gets_right(heard):
    right, wrong, fragile = ("A|B|" * 10, "a b " * 10), ("A", "b"), ("D", "d")
    slight = heard([right] * 20 + [wrong, fragile]).accuracy(w=HEARS_D_AS_C).metric
    assert (slight.base, slight.other, slight.loss) == pytest.approx((1 / 402, 2 / 402, 1 / 401))
    assert not slight.loses_more_than(0.01)
    assert heard([right] * 10 + [fragile] * 10).accuracy(w=HEARS_D_AS_C).metric.loses_more_than(0.01)


def test_an_empty_transcript_is_named_in_the_first_row_too(heard):
    with pytest.raises(InputError, match=r"row 0.*the transcript is empty"):
        heard([("A", ""), *[("A", "a")] * 16])


def test_a_ctc_model_needs_its_own_vocabulary(heard, tmp_path):
    (tmp_path / "vocab.json").write_text('{"<pad>": 0, "Z": 6}')
    with pytest.raises(InputError, match="has 7 symbols"):
        heard([("A", "a")] * 16)
    (tmp_path / "vocab.json").unlink()
    with pytest.raises(InputError, match=r"a CTC model with its vocab\.json"):
        heard([("A", "a")] * 16)


def test_generated_tokens_are_decoded_by_the_tokenizer(store, tmp_path):
    beside = write_tokenizer(tmp_path, ["one", "two"])
    columns = {"input_values": [[0.5]], "text": ["One two two"]}
    batch = next(open_dataset(store, WAVE, columns, metric="wer", beside=beside).batches(1))
    choice = MetricChoice(
        name="wer", output=TOKENS, higher_is_better=False, confidence=0.95, token_ids=None, threshold=0
    )
    layout = OutputLayout(name=TOKENS, kind="ignore", reason="", is_float=False, shape=(1, None), row_axis=0)
    scorer = WordErrorRate(choice, [layout])
    scorer.add(batch, [np.array([[4, 5, 5]])], [np.array([[5]])])
    assert (scorer.result().base, scorer.result().other) == pytest.approx((0, 2 / 3))


def test_case_and_punctuation_are_no_errors_but_marks_are():
    assert normal_words("<|0.00|> Don\u2019t, well-known CAFE\u0301! किताब") == [
        "dont",
        "well",
        "known",
        "café",
        "किताब",
    ]


def test_transcripts_come_from_each_folders_metadata_and_cannot_be_cut(store, tmp_path):
    for folder, samples in (("a", 800), ("b", 1600), ("c", 3200)):
        (tmp_path / folder).mkdir()
        for name in "xy":
            soundfile.write(tmp_path / folder / f"{name}.wav", np.zeros(samples), 16000)
    settings = {"metric": "wer", "audio": {"sample_rate": 16000, "max_seconds": 0.1}}
    assert not open_dataset(store, WAVE, tmp_path, **settings).has_labels
    for folder in "abc":
        (tmp_path / folder / "metadata.csv").write_text(f"file_name,transcription\nx.wav,in {folder}\n")
    dataset = open_dataset(store, WAVE, tmp_path, **settings)
    assert [batch.label(0) for batch in dataset.batches(1)] == ["in a", "in b"]
    assert any("longer than 0.1 seconds were left out" in note for note in dataset.notes)
