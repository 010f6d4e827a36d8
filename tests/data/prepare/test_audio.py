import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from support.datasets import open_dataset, rows_of, signature
from support.graphs import load, model_of

from calibrant.config.reading import ReadOptions
from calibrant.data.load import data_digest
from calibrant.errors import InputError

WAVE = signature({"input_values": ("float32", ("batch", "samples"))})
PLAIN = {"sample_rate": 16000}


def tone(seconds=0.5, rate=16000, hertz=440):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def save(path, samples=None, rate=16000):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, tone() if samples is None else samples, rate)
    return path


def encoded(samples):
    soundfile.write(content := io.BytesIO(), samples, 16000, format="FLAC")
    return content.getvalue()


@pytest.fixture
def clips(tmp_path):
    return tmp_path / "clips"


@pytest.fixture
def extracted(store, tmp_path, clips):
    def extracted(samples, model, name=None, **settings):
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
        clips.mkdir(exist_ok=True)
        soundfile.write(clips / "one.wav", samples, 16000, "FLOAT")
        return np.array(rows_of(open_dataset(store, model, clips, beside=tmp_path), name)[0])

    return extracted


# From transformers' WhisperFeatureExtractor: the loudest mel of frames 0, 10, 50 and 90, its level, and the floor.
@pytest.mark.parametrize(
    ("mels", "loudest", "levels", "floor"),
    [
        (80, [0, 23, 62, 77], [1.3925, 1.3926, 1.3248, 1.272], -0.5861),
        (128, [1, 37, 99, 123], [1.4143, 1.423, 1.3481, 1.3081], -0.5341),
    ],
)
def test_whispers_features_are_those_of_transformers(extracted, mels, loudest, levels, floor):
    time = np.arange(16000) / 16000
    chirp = 0.5 * np.sin(2 * np.pi * (100 * time + 3900 * time**2)) + 0.1
    model = signature({"input_features": ("float32", ("batch", "mels", "frames"))})
    features = extracted(chirp, model, feature_extractor_type="WhisperFeatureExtractor", feature_size=mels)
    assert features.shape == (mels, 3000)
    assert features[:, [0, 10, 50, 90]].argmax(0).tolist() == loudest
    np.testing.assert_allclose(features[:, [0, 10, 50, 90, -1]].max(0), [*levels, floor], atol=1e-4)


def test_a_waveform_is_normalized_before_it_is_padded_to_a_fixed_length(extracted):
    model = signature({"input_values": ("float32", ("batch", 9000)), "attention_mask": ("int64", ("batch", 9000))})
    values = extracted(tone() + 0.25, model, feature_size=1)
    np.testing.assert_allclose(values, np.pad(tone() / tone().std(), (0, 1000)), atol=1e-4)
    assert extracted(tone(), model, "attention_mask", feature_size=1).tolist() == [1] * 8000 + [0] * 1000


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"feature_extractor_type": "ASTFeatureExtractor"}, "is 'ASTFeatureExtractor', and only"),
        ({"feature_extractor_type": "WhisperFeatureExtractor"}, r"80 mels, but .* \[batch, 128, 3000\]"),
        ({"feature_size": 1, "sampling_rate": 0}, "sampling_rate"),
    ],
)
def test_features_that_cannot_be_made_are_refused(extracted, settings, message):
    with pytest.raises(InputError, match=message):
        extracted(tone(), signature({"x": ("float32", ("batch", 128, 3000))}), **settings)


def test_the_rate_is_never_guessed(store, clips):
    with pytest.raises(InputError, match=r"reading\.audio\.sample_rate"):
        open_dataset(store, WAVE, save(clips / "a.wav"))


@pytest.mark.parametrize("suffix", ["wav", "FLAC", "mp3", "ogg"])
def test_each_format_becomes_mono_at_the_models_rate(store, clips, suffix):
    save(clips / f"a.{suffix}", np.column_stack([1.5 * tone(rate=44100), 0.5 * tone(rate=44100)]), 44100)
    samples = rows_of(open_dataset(store, WAVE, clips, audio=PLAIN))[0]
    np.testing.assert_allclose(samples[500:7500], tone()[500:7500], atol=0.03)


@pytest.mark.parametrize("form", ["bytes", "struct", "path", "struct of a path", "array", "dicts", "paths"])
def test_clips_come_in_tables_and_from_python(store, clips, form):
    path = save(clips / "deep" / "a.flac")
    cell = {
        "bytes": encoded(tone()),
        "struct": {"bytes": encoded(tone()), "path": "elsewhere.flac"},
        "path": "deep/a.flac",
        "struct of a path": {"bytes": None, "path": "a.flac"},
    }.get(form, {"array": tone().tolist(), "sampling_rate": 16000})
    pq.write_table(pa.table({"audio": [cell], "id": ["x"]}), clips / "rows.parquet")
    data = {"dicts": [{"audio": cell}], "paths": [path]}.get(form, clips / "rows.parquet")
    np.testing.assert_allclose(rows_of(open_dataset(store, WAVE, data, audio=PLAIN))[0], tone(), atol=1e-4)


@pytest.mark.parametrize(
    ("suffix", "kept"), [("wav", 0.5), ("flac", 0.5), ("ogg", 0.5), ("mp3", 0.5), ("mp3", 0), ("wav", 0)]
)
def test_a_damaged_clip_is_named(store, clips, suffix, kept):
    path = save(clips / f"bad.{suffix}", np.random.default_rng(0).uniform(-1, 1, 48000))
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match=rf"bad\.{suffix}.* is damaged"):
        open_dataset(store, WAVE, clips, audio=PLAIN)


def test_an_mp3_is_cut_short_only_if_it_states_its_length(store, clips):
    path = save(clips / "a.mp3", np.random.default_rng(0).uniform(-1, 1, 48000))
    content, tag = path.read_bytes(), b"ID3\3\0\0\0\0\1\0" + bytes(128)
    path.write_bytes(tag + content[: len(content) // 2])
    with pytest.raises(InputError, match="cut short"):
        open_dataset(store, WAVE, clips, audio=PLAIN)
    for whole in (tag + content, content.replace(b"Xing", bytes(4))):
        path.write_bytes(whole)
        assert len(open_dataset(store, WAVE, clips, audio=PLAIN)) == 1


def test_long_clips_are_cut_into_windows_up_to_the_limit(store, clips):
    save(clips / "long.wav", tone(2.7) * np.linspace(0, 1, 43200))
    dataset = open_dataset(store, WAVE, clips, audio=PLAIN | {"max_seconds": 1})
    assert sorted(batch.feeds["input_values"].size for batch in dataset.batches(1)) == [11200, 16000, 16000]
    assert "longer than 1 seconds were cut" in dataset.notes[0]
    assert len(open_dataset(store, WAVE, clips, audio=PLAIN | {"max_seconds": 1, "max_clips": 2})) == 2


def test_clips_of_different_lengths_are_never_padded_to_share_a_batch(store, clips):
    text = """g (float[batch, n] input_values, int64[batch, n] attention_mask) => (float[batch, frames, 400] y) {
        y = Reshape (input_values, framed) }"""
    model = load(store, model_of(text, framed=[0, -1, 400]))
    for name, seconds, hertz in (("a", 0.1, 200), ("b", 0.1, 300), ("c", 0.2, 200)):
        save(clips / f"{name}.wav", tone(seconds, hertz=hertz))
    batches = list(open_dataset(store, model, clips, source=model, audio=PLAIN).batches(8))
    assert [batch.feeds["input_values"].shape for batch in batches] == [(2, 1600), (1, 3200)]


def test_the_key_follows_the_clips_that_a_table_names(clips):
    save(clips / "a.wav")
    (clips / "metadata.csv").write_text("file_name,transcription\na.wav,one\n")
    before = data_digest(clips, model=None, options=ReadOptions())
    save(clips / "a.wav", tone(hertz=300))
    assert data_digest(clips, model=None, options=ReadOptions()) != before
