"""Scores models on photos that are unlike the calibration's, a JSON line each: the SQNR under each shift.

python -m suite.shifts CASE MODEL... [--split NAME] [--rows N]
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy.ndimage import gaussian_filter

from suite.cases import describe, read_split
from suite.judge import answers, open_model

Shift = Callable[[np.ndarray, np.random.Generator], np.ndarray]

# Of pixels from 0 to 1: [photo, colour, row, column].
SHIFTS: dict[str, Shift] = {
    "none": lambda pixels, _: pixels,
    "noise": lambda pixels, random: pixels + random.normal(0, 0.04, pixels.shape),
    "heavy noise": lambda pixels, random: pixels + random.normal(0, 0.12, pixels.shape),
    "specks": lambda pixels, random: np.where(random.random(pixels[:, :1].shape) < 0.02, pixels < 0.5, pixels),
    "blur": lambda pixels, _: gaussian_filter(pixels, (0, 0, 2, 2)),
    "sharpened": lambda pixels, _: 3 * pixels - 2 * gaussian_filter(pixels, (0, 0, 1, 1)),
    "dark": lambda pixels, _: pixels * 0.3,
    "contrast": lambda pixels, _: 2.5 * pixels - 0.75,
    "colours swapped": lambda pixels, _: pixels[:, ::-1],
}


def shifted(photos: np.ndarray, shift: Shift) -> np.ndarray:
    """The photos are normalized. Among so many, each colour reaches both of its ends."""
    low, high = (extreme(photos, (0, 2, 3), keepdims=True) for extreme in (np.min, np.max))
    pixels = shift((photos - low) / (high - low), np.random.default_rng(0))
    return (np.rint(pixels.clip(0, 1) * 255) / 255 * (high - low) + low).astype(np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--split", default="test")
    parser.add_argument("--rows", type=int, default=64)
    options = parser.parse_args()
    batches, task = read_split(options.case, options.split)[0], describe(options.case)["task"]
    [name] = batches[0]
    photos = np.concatenate([batch[name] for batch in batches])[: options.rows]
    base, models = open_model(options.case / "model.onnx"), {path.stem: open_model(path) for path in options.models}
    figures: dict[str, dict[str, float]] = {stem: {} for stem in models}
    for title, shift in SHIFTS.items():
        fed = [{name: photo[None]} for photo in shifted(photos, shift)]
        expected = answers(base, fed, task)
        for stem, model in models.items():
            ratio = np.square(expected).sum() / np.square(answers(model, fed, task) - expected).sum()
            figures[stem][title] = round(10 * float(np.log10(ratio)), 1)
    for stem, by_shift in figures.items():
        print(json.dumps({"model": stem, "shifts": by_shift}))


if __name__ == "__main__":
    main()
