"""Hugging Face's feature extractors for audio, with the fields of their `preprocessor_config.json`."""

from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import BaseModel, Field, ValidationError

from calibrant.arrays import Array
from calibrant.config.reading import AudioOptions, SampleRate
from calibrant.data.formats.table import quoted
from calibrant.data.prepare.companions import read_settings
from calibrant.errors import InputError

# Whisper's filters end here, whatever the rate.
TOP_HERTZ = 8000


class Waveform(BaseModel):
    """The samples themselves, as wav2vec2, HuBERT and WavLM take them."""

    sampling_rate: SampleRate = 16000
    do_normalize: bool = True
    padding_value: float = 0.0

    def padded(self, samples: Array, length: int) -> Array:
        if self.do_normalize:
            samples = (samples - samples.mean()) / np.sqrt(samples.var() + 1e-7)
        return np.pad(samples, (0, length - len(samples)), constant_values=self.padding_value)


class LogMel(Waveform):
    """Whisper's spectrogram. Dither is left out: it would make every reading differ."""

    feature_size: int = Field(default=80, ge=1, le=512)
    n_fft: int = Field(default=400, ge=2, le=4096)
    hop_length: int = Field(default=160, ge=64, le=4096)
    chunk_length: int = Field(default=30, ge=1, le=120)

    def spectrogram(self, samples: Array) -> Array:
        """[mels, frames]."""
        frames = sliding_window_view(np.pad(samples, self.n_fft // 2, "reflect"), self.n_fft)[:: self.hop_length]
        power = np.abs(np.fft.rfft(frames[:-1] * np.hanning(self.n_fft + 1)[:-1])) ** 2
        levels = np.log10(np.maximum(self._filters @ power.T, 1e-10))
        scaled: Array = (np.maximum(levels, levels.max() - 8) + 4) / 4
        return scaled.astype(np.float32)

    @cached_property
    def _filters(self) -> Array:
        """Triangles of equal area on Slaney's scale, which is linear up to 1 kHz (15 mels) and then logarithmic."""
        step = np.log(6.4) / 27
        mels = np.linspace(0, 15 + np.log(TOP_HERTZ / 1000) / step, self.feature_size + 2)
        edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(step * (mels - 15)))
        bins = np.linspace(0, self.sampling_rate // 2, self.n_fft // 2 + 1)
        corners = sliding_window_view(edges, 3)
        return np.array([np.interp(bins, three, (0, 2 / (three[2] - three[0]), 0)) for three in corners])


EXTRACTORS = {"Wav2Vec2FeatureExtractor": Waveform, "WhisperFeatureExtractor": LogMel}


def read_extractor(path: Path | None, options: AudioOptions) -> Waveform:
    """The rate is never guessed: the gate cannot notice a wrong one, as both models would hear the same."""
    settings = read_settings(path)
    if path is None and options.sample_rate is None:
        raise InputError(
            "The data is audio, and there is no preprocessor_config.json beside the model. Put it there, name it with "
            "--set reading.audio.preprocessor=FILE, or set reading.audio.sample_rate for a model that takes samples."
        )
    # The first wav2vec2 repositories name no extractor.
    unnamed = "Wav2Vec2FeatureExtractor" if path is None or settings.get("feature_size") == 1 else "none"
    name = str(settings.get("feature_extractor_type") or unnamed)
    if name not in EXTRACTORS:
        raise InputError(
            f"The feature extractor of {path} is {quoted(name)}, and only {' and '.join(EXTRACTORS)} are known. "
            "Prepare the tensors in a module:function."
        )
    settings |= {"sampling_rate": options.sample_rate} if options.sample_rate else {}
    # Whisper's extractor does not read this from its file.
    settings |= {"do_normalize": False} if path is None or EXTRACTORS[name] is LogMel else {}
    try:
        return EXTRACTORS[name].model_validate(settings)
    except ValidationError as error:
        problem = f"{error.errors()[0]['loc'][0]}: {error.errors()[0]['msg']}"
        raise InputError(f"{path} does not say how to prepare audio in a known way ({problem}). Fix it.") from None
