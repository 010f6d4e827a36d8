"""Noisy copies of a few photos, to calibrate on beside the real ones.

Clean photos hardly stir the channels that answer to grain, so their ranges would be far too tight for a photo taken in
poor light. Other channels' ranges stay as they are.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from calibrant.arrays import Array
from calibrant.data.batch import Batch
from calibrant.quant.calibrate.sampling import fold_of, scramble

COLOURS = 3
SMALLEST_SIDE = 16
# The noise's deviation, as a share of a colour's range in the photo. Colours differ in scale, as in HSV.
STRENGTH = 0.1
KEYS_TRIED = 64


def noisy_copies(batch: Batch) -> Iterator[Batch]:
    """One for each half of the statistics: what only one half holds makes every range of the other look too tight."""
    photos = [name for name, feed in batch.feeds.items() if _is_photos(feed, batch.fed_rows)]
    candidates = scramble(np.add.outer(batch.keys, np.arange(1, KEYS_TRIED + 1, dtype=np.uint64)))
    for half in (0, 1) if photos else ():
        keys = candidates[np.arange(len(batch)), (fold_of(candidates) == half).argmax(1)]
        seeds = np.resize(keys, batch.fed_rows).tolist()
        noisy = {name: np.stack([*map(_with_noise, batch.feeds[name], seeds, strict=True)]) for name in photos}
        yield replace(batch, feeds=batch.feeds | noisy, keys=keys)


def _is_photos(feed: Array, rows: int) -> bool:
    if feed.ndim != 4 or len(feed) != rows or not (feed.dtype.kind == "f" or feed.dtype == np.uint8):
        return False
    colours, *sides = sorted(feed.shape[1:])
    return colours == COLOURS != feed.shape[2] and min(sides) >= SMALLEST_SIDE and bool(np.isfinite(feed).all())


def _with_noise(photo: Array, seed: int) -> Array:
    sides = (1, 2) if len(photo) == COLOURS else (0, 1)
    low, high = (extreme(photo, sides, keepdims=True).astype(np.float32) for extreme in (np.min, np.max))
    noise = np.random.default_rng(seed).standard_normal(photo.shape, np.float32) * (STRENGTH * (high - low))
    return np.asarray(np.clip(photo + noise, low, high), photo.dtype)
