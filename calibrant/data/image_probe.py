"""Asks the source model what no file says of its images: their sides' stride, and a detector's range and colours."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from calibrant.arrays import Array, Feeds
from calibrant.config.reading import ImageOptions, ReadOptions
from calibrant.data.dataset import Dataset
from calibrant.data.load import load_data
from calibrant.data.prepare.images import RANGE_ADVICE, RANGE_SETTINGS, SIZE_SETTINGS, pixel_scale
from calibrant.data.stored import StoredRows
from calibrant.detection.boxes import Boxes, match
from calibrant.detection.head import Head, image_size
from calibrant.detection.recognition import STRIDES, Clues, recognise
from calibrant.errors import InputError
from calibrant.graph.parts import open_in_runtime
from calibrant.graph.signature import Signature
from calibrant.records import Ref
from calibrant.runtime.protocol import Session
from calibrant.store.documents import Document
from calibrant.store.graphs import get_graph
from calibrant.store.objects import Store

RANGE_IMAGES, COLOUR_IMAGES = 12, 64
WHOLE = "0 to 255"
RANGES: dict[str, dict[str, Any]] = {
    WHOLE: {"scale": 1},
    "0 to 1": {"scale": 1 / 255},
    "-1 to 1": {"scale": 1 / 255, "mean": 0.5, "std": 0.5},
    "ImageNet's range": {"scale": 1 / 255, "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)},
}
CONFIDENT = 0.3
# A range is the model's if it finds this many boxes, and so many times what the next best does.
FEWEST_BOXES, LEAD = 4, 2
# In standard errors. YOLOX finds only a tenth less with the wrong order of colours, so many images are needed.
CLEAR, FEWEST_IMAGES = 3, 16
TRIED_SIDE = 2 * STRIDES[-1]


class ImageSettings(Document):
    image: ImageOptions
    notes: tuple[str, ...] = ()


def is_worth_asking(signature: Signature, options: ImageOptions) -> bool:
    """For a model without a preprocessor's file."""
    is_open = None in (options.channels, options.letterbox) or not _states(options, RANGE_SETTINGS)
    has_free_sides = any(not isinstance(size, int) for port in signature.inputs for size in (port.shape or ())[1:])
    is_unsized = not (options.multiple_of or options.crop or isinstance(options.resize, tuple))
    return not signature.parts and ((_may_detect(signature) and is_open) or (has_free_sides and is_unsized))


def _may_detect(signature: Signature) -> bool:
    """A list without a batch axis has a box, and at most a score, a class and an image's number."""
    shapes = [port.shape for port in signature.outputs]
    return any(shape is None or len(shape) == 3 or (len(shape) == 2 and shape[1] in range(4, 8)) for shape in shapes)


def settle_images(
    store: Store, *, source: Ref, signature: Signature, data: object, options: ReadOptions, metric: str
) -> Ref:
    """The job's settings for images, with what the model shows in place of those that are not set."""
    image, notes = options.image, []
    plain = {"scale": 1, "mean": None, "std": None, "channels": "rgb", "max_images": COLOUR_IMAGES}

    def sample(**changes: object) -> _Sample:
        reading = options.model_copy(update={"image": image.model_copy(update=plain | changes), "label": False})
        return _Sample(store, load_data(store, data, signature=signature, options=reading, metric=metric))

    session, first = open_in_runtime(store, store.path(source), "onnxruntime"), sample(max_images=1)
    if image.multiple_of is None and (stride := _stride(session, signature, first)) > 1:
        image = image.model_copy(update={"multiple_of": stride})
        notes.append(f"The model runs only where an image's sides are multiples of {stride}, so they were made so.")
    if first.is_scaled and _may_detect(signature):
        fitted = {} if _states(image, (*SIZE_SETTINGS, "letterbox")) else {"letterbox": "centre"}
        with suppress(_Unrunnable):
            found, said = _Detector(session, Clues.of(get_graph(store, source)), sample(**fitted)).settings(image)
            image, notes = image.model_copy(update=found), notes + said
    return ImageSettings(image=image, notes=tuple(notes)).put(store)


class _Unrunnable(Exception):
    """A later step says why, with the row."""


class _Sample:
    """A few rows whose pixels are RGB from 0 to 255."""

    def __init__(self, store: Store, rows: Ref) -> None:
        self._dataset = Dataset(store, rows)
        field = max(StoredRows.get(store, rows).inputs, key=lambda each: (each.pixels is not None, each.rank))
        self.name, self.is_scaled = field.name, field.pixels is not None
        self.axis = field.pixels.channel_axis if field.pixels else -1 if self._first.shape[-1] in (1, 3, 4) else -3
        self.channels = self._first.shape[self.axis]

    @property
    def _first(self) -> Array:
        return next(self.feeds(1))[self.name]

    def feeds(self, limit: int) -> Iterator[Feeds]:
        return (batch.feeds for batch in self._dataset.batches(1, limit=limit))


def _run(session: Session, feeds: Feeds) -> list[Array]:
    try:
        return session(feeds)
    except Exception as error:  # Runtimes' errors share no base class.
        raise _Unrunnable from error


def _stride(session: Session, signature: Signature, sample: _Sample) -> int:
    """The smallest that runs. Halving rounds up in some models and down in others, so both neighbours are tried."""
    feeds = next(sample.feeds(1))
    feed, declared = feeds[sample.name], next(port.shape for port in signature.inputs if port.name == sample.name)
    sides = [axis % feed.ndim for axis in (-3, -2, -1) if axis != sample.axis]
    free = [axis for axis in sides if declared and not isinstance(declared[axis], int)]
    for stride in (1, 2, *STRIDES) if free else ():
        with suppress(_Unrunnable):
            for side in (TRIED_SIDE + stride, TRIED_SIDE - stride):
                shape = [side if axis in free else size for axis, size in enumerate(feed.shape)]
                _run(session, {**feeds, sample.name: np.zeros(shape, feed.dtype)})
            return stride
    return 1


class _Finding(NamedTuple):
    boxes: int
    range: str
    head: Head


class _Detector:
    def __init__(self, session: Session, clues: Clues, sample: _Sample) -> None:
        self._session, self._clues, self._sample = session, clues, sample

    def settings(self, given: ImageOptions) -> tuple[dict[str, Any], list[str]]:
        """Nothing if the model is no detector."""
        is_stated = _states(given, RANGE_SETTINGS)
        ranges = {"the stated range": given.model_dump(include=set(RANGE_SETTINGS))} if is_stated else RANGES
        tried = {name: ImageOptions(**values, channels=given.channels) for name, values in ranges.items()}
        fitting = (name for name, each in tried.items() if np.size(each.mean or 0) in (1, self._sample.channels))
        findings = [finding for name in fitting if (finding := self._finding(name, tried[name]))]
        if not findings:
            return {}, []
        best, *others = sorted(findings, key=lambda finding: -finding.boxes)
        found, head = dict(ranges[best.range]), best.head
        counts = ", ".join(f"{each.boxes} with {each.range}" for each in (best, *others))
        if not is_stated and best.boxes < max([FEWEST_BOXES, *(LEAD * each.boxes for each in others)]):
            raise InputError(
                f"The model's output is {head.name}, but what it finds in a few images does not show what range "
                f"its pixels have (boxes: {counts}). Say it: {RANGE_ADVICE}"
            )
        said = [] if is_stated else [f"pixels from {best.range} (boxes found in a few images: {counts})"]
        if given.channels is None and self._sample.channels == 3:
            # YOLOX has been trained on OpenCV's raw pixels since its version 0.1.1.
            usual = "bgr" if head.box_format == "grid" and found["scale"] == 1 and not found.get("std") else "rgb"
            found["channels"], lead = self._colours(head, tried[best.range], usual, is_stated=is_stated)
            said.append(f"{found['channels'].upper()} (its scores change by {lead:+.0%} with BGR in place of RGB)")
        if head.is_dense and not _states(given, (*SIZE_SETTINGS, "letterbox")):
            found["letterbox"] = "corner" if head.box_format == "grid" else "centre"
            said.append(f"letterbox={found['letterbox']}, as is usual for {head.name}")
        note = f"Taken from the model, for want of settings in reading.image: {'; '.join(said)}."
        return found, [note] if said else []

    def _finding(self, name: str, options: ImageOptions) -> _Finding | None:
        """A wrong range may give confident boxes too, but not the same ones in an image and in its mirror."""
        rows = list(self._sample.feeds(RANGE_IMAGES))
        answers = [(image_size(feeds), self._outputs(feeds, options)) for feeds in rows]
        if not (head := recognise(self._clues, answers)):
            return None
        count = 0
        for feeds, (_, outputs) in zip(rows, answers, strict=True):
            if len(straight := head.detections(_lines(head, outputs, feeds), CONFIDENT)):
                mirrored = _lines(head, self._outputs(feeds, options, mirrored=True), feeds)
                mirrored = head.detections(mirrored, CONFIDENT)
                width = (image_size(feeds) or (0, 0))[1]
                mirrored.corners[:, [0, 2]] = width - mirrored.corners[:, [2, 0]]
                ours, theirs = match(straight, mirrored)
                count += int((straight.classes[ours] == mirrored.classes[theirs]).sum())
        return _Finding(count, name, head)

    def _colours(self, head: Head, options: ImageOptions, usual: str, *, is_stated: bool) -> tuple[str, float]:
        """The usual order must do no worse, and the other clearly better. Also by what share BGR is ahead."""
        powers: list[list[float]] = []
        lead = 0.0
        for feeds in self._sample.feeds(COLOUR_IMAGES):
            orders = (options.model_copy(update={"channels": order}) for order in ("rgb", "bgr"))
            scores = (_lines(head, self._outputs(feeds, order), feeds).scores for order in orders)
            powers.append([np.nansum(np.square(each.clip(0))) for each in scores])
            rgb, bgr = np.transpose(powers)
            gains = (bgr - rgb) / (bgr + rgb + 1)
            lead = gains.mean() * np.sqrt(len(gains)) / (gains.std() + 1e-9)
            if is_clear := abs(lead) > CLEAR and len(gains) >= FEWEST_IMAGES:
                break
        better, share = "bgr" if lead > 0 else "rgb", float(bgr.sum() / (rgb.sum() or 1) - 1)
        if better == usual or is_clear:
            return better, share
        if not is_stated:
            raise InputError(
                f"The model's scores change by {share:+.0%} with BGR in place of RGB, which does not show what "
                "order its colours have. Say it: --set reading.image.channels=rgb, or =bgr."
            )
        return "rgb", share

    def _outputs(self, feeds: Feeds, options: ImageOptions, *, mirrored: bool = False) -> list[Array]:
        sample = self._sample
        pixels = feeds[sample.name]
        if options.channels == "bgr" and sample.channels == 3:
            pixels = np.flip(pixels, sample.axis)
        if mirrored:
            pixels = np.flip(pixels, -2 if sample.axis == -1 else -1)
        values = pixel_scale(options, sample.axis).values(pixels).astype(pixels.dtype)
        return _run(self._session, {**feeds, sample.name: values})


def _lines(head: Head, outputs: list[Array], feeds: Feeds) -> Boxes:
    return head.lines(outputs, image_size(feeds) or (1, 1))[0]


def _states(options: ImageOptions, settings: tuple[str, ...]) -> bool:
    return any(getattr(options, name) is not None for name in settings)
