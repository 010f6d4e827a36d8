"""A clip as the tensors that a model takes, window by window."""

from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.arrays import Array
from calibrant.config.reading import AudioOptions
from calibrant.data.formats.clips import read_clip
from calibrant.data.formats.table import CellError
from calibrant.data.prepare.audio_features import LogMel, read_extractor
from calibrant.data.prepare.input_roles import InputRoles, describe
from calibrant.errors import InputError
from calibrant.graph.signature import Port

# One frame of wav2vec2, whose convolutions fail on less.
MIN_SECONDS = 0.025


class AudioPreparer:
    def __init__(self, name: str, roles: InputRoles, options: AudioOptions, preprocessor: Path | None) -> None:
        self._port, self._mask = roles.inputs[name], roles.mask
        self._extractor = extractor = read_extractor(preprocessor, options)
        self._rate = extractor.sampling_rate
        *others, last = self._port.shape or (None,)
        self._fixed = last if isinstance(last, int) else None
        self._lines = 1
        if isinstance(extractor, LogMel):
            self._lines = extractor.feature_size
            self._fixed = self._fixed * extractor.hop_length if self._fixed else extractor.chunk_length * self._rate
        if len(others) > 1 and isinstance(others[-1], int) and others[-1] != self._lines:
            made = f"{self._lines} mels" if isinstance(extractor, LogMel) else "one line of samples"
            raise InputError(
                f"A clip is made into {made}, but the model takes {describe(self._port)}. "
                "Check reading.audio.preprocessor, or prepare the tensors in a module:function."
            )
        self._window = self._fixed or max(1, round(options.max_seconds * self._rate))
        self.notes: dict[str, None] = {}

    def windows(self, cell: Any, *, most: int, whole: bool) -> Iterator[dict[str, Array]]:
        """The inputs for the clip's first windows. With `whole`, none for a clip that does not fit in one."""
        pieces = read_clip(cell, self._rate, self._window)
        first = list(islice(pieces, 2))
        longer = f"Clips longer than {self._window / self._rate:g} seconds"
        if len(first[0]) < MIN_SECONDS * self._rate and not self._fixed:
            raise CellError(f"the clip is shorter than {MIN_SECONDS * 1000:g} ms")
        if len(first) > 1 and whole:
            self.notes[f"{longer} were left out, as a transcript cannot be cut into windows."] = None
            return
        if len(first) > 1:
            self.notes[f"{longer} were cut into windows, and at most {most} of each were read."] = None
        yield self._inputs(first[0])
        for piece in islice(chain(first[1:], pieces), most - 1):
            # A short rest would be mostly padding.
            if 2 * len(piece) >= self._window:
                yield self._inputs(piece)

    def _inputs(self, samples: Array) -> dict[str, Array]:
        extractor = self._extractor
        features = extractor.padded(samples, self._fixed or len(samples))
        heard = np.arange(len(features)) < len(samples)
        if isinstance(extractor, LogMel):
            features = extractor.spectrogram(features)
            heard = heard[:: extractor.hop_length][: features.shape[1]]
        elif len(self._port.shape or ()) == 3:
            features = features[None]
        return {self._port.name: features} | ({self._mask: heard} if self._mask else {})


def takes_audio(port: Port) -> bool:
    return np.dtype(port.dtype).kind == "f" and (port.shape is None or len(port.shape) in (1, 2, 3))
