"""An audio clip as mono samples at a given rate."""

import io
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path, PurePath
from typing import Any, BinaryIO

import numpy as np
import soundfile
import soxr

from calibrant.arrays import Array
from calibrant.data.formats.numbers import as_numbers
from calibrant.data.formats.table import CellError, is_blank

RATES = range(1_000, 384_001)
MAX_CHANNELS = 8
# libsndfile reads what there is of a WAV or OGG file that was cut short, and says so only in its log.
_CUT_SHORT = re.compile(r"\ndata : (\d+) \(should be|lacks an end-of-stream bit.\nOgg: Junk after")
# Programs that write to a pipe state a length from here up.
_UNKNOWN_LENGTH = 0x7FFF0000
# Two frames: encoders differ on whether the first one counts.
_MP3_SLACK = 2304


def read_clip(cell: Any, rate: int, window: int) -> Iterator[Array]:
    """In pieces of at most `window` samples, so that a long recording is never held whole."""
    empty = True
    for block, given in _blocks(cell, window / rate):
        if not np.isfinite(block).all():
            raise CellError("the clip holds NaN or an infinity")
        mono = block.mean(axis=1)
        piece = mono if given == rate else soxr.resample(mono, given, rate)[:window]
        if len(piece):
            empty = False
            yield piece
    if empty:
        raise CellError("the clip has no samples")


def _blocks(cell: Any, seconds: float) -> Iterator[tuple[Array, int]]:
    """[samples, channels], and their rate."""
    if isinstance(cell, Mapping) and cell.get("array") is not None:
        array, rate = as_numbers(cell["array"]), cell.get("sampling_rate")
        if array.ndim not in (1, 2) or (array.size and array.dtype.kind != "f"):
            raise CellError("the clip's array is not floats, as [samples] or [channels, samples]")
        samples = np.atleast_2d(array).T.astype(np.float32)
        step = _block_length(rate, samples.shape[1], seconds)
        yield from ((samples[at : at + step], int(rate or 0)) for at in range(0, len(samples), step))
        return
    source = (cell.get("bytes") or cell.get("path")) if isinstance(cell, Mapping) else cell
    if is_blank(source) or not isinstance(source, bytes | str | PurePath):
        raise CellError("the cell holds no clip")
    try:
        with ExitStack() as stack:
            # Opened here, so that a file that may not be read is not called damaged.
            content = io.BytesIO(source) if isinstance(source, bytes) else stack.enter_context(Path(source).open("rb"))
            is_counted = _counts_frames(content)
            file = stack.enter_context(soundfile.SoundFile(content))
            if (stated := _CUT_SHORT.search(file.extra_info)) and int(stated[1] or 0) < _UNKNOWN_LENGTH:
                raise soundfile.SoundFileError("it is cut short")
            step = _block_length(file.samplerate, file.channels, seconds)
            while len(block := file.read(step, "float32", always_2d=True)):
                yield block, file.samplerate
            if is_counted and file.frames - file.tell() > _MP3_SLACK:
                raise soundfile.SoundFileError("it is cut short")
    except soundfile.SoundFileError as error:
        path = cell.get("path") if isinstance(cell, Mapping) else cell
        name = f" {os.fspath(path)}" if isinstance(path, str | PurePath) else ""
        reason = str(getattr(error, "error_string", error)).rstrip(".")
        raise CellError(f"the clip{name} is damaged, or is no WAV, FLAC, MP3 or OGG ({reason})") from None


def _counts_frames(content: BinaryIO) -> bool:
    """Whether it is an MP3 whose first frame states its length. That of any other MP3 is only a guess."""
    start = content.read(10)
    tag = 10 + sum(byte << 7 * place for place, byte in enumerate(start[:5:-1])) if start[:3] == b"ID3" else 0
    content.seek(tag)
    frame = content.read(48)
    content.seek(0)
    return re.match(rb"\xff.{12,37}(Xing|Info)", frame, re.DOTALL) is not None


def _block_length(rate: Any, channels: int, seconds: float) -> int:
    if rate not in RATES or not 0 < channels <= MAX_CHANNELS:
        raise CellError(
            f"the clip has {channels} channels at {rate} Hz. "
            f"The limits are {MAX_CHANNELS} channels, and {RATES[0]:,} to {RATES[-1]:,} Hz"
        )
    return max(1, round(seconds * int(rate)))
