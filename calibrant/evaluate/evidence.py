"""What the graph and the FP32 model's answers show of an output, and the layout that follows from it."""

import itertools

import numpy as np

from calibrant.arrays import Array
from calibrant.config.gate import OutputKind
from calibrant.data.batch import Batch
from calibrant.detection.head import Head
from calibrant.errors import InputError
from calibrant.evaluate.outputs import CLASS_SCORES, Kind, OutputLayout

Shape = tuple[int, ...]
# A synthesizer makes hundreds of samples of each phoneme or frame. A filter keeps the length, and the phase too.
LEAST_UPSAMPLING = 16


class Evidence:
    """What has been seen of one output."""

    def __init__(self, name: str, maker: str, parts: tuple[str, ...], row_axis: int | None, vocabulary: int) -> None:
        self.name, self.maker, self.parts, self.row_axis = name, maker, parts, row_axis
        self.vocabulary = vocabulary
        self.is_float = False
        self.head: Head | None = None
        """If it holds a detector's boxes."""
        self.low = self.high = np.nan
        self.shapes: dict[tuple[Shape, ...], set[Shape]] = {}
        """The output's shapes, by the shapes of the feeds."""
        self.token_axes: set[int] | None = None
        self.unit_sum_axes: set[int] | None = None

    def add(self, output: Array, batch: Batch) -> None:
        self.is_float = output.dtype.kind == "f"
        fed = tuple(feed.shape for feed in batch.feeds.values())
        self.shapes.setdefault(fed, set()).add(output.shape)
        if self.row_axis is not None and output.shape[self.row_axis : self.row_axis + 1] != (batch.fed_rows,):
            self.row_axis = None
        if batch.mask is not None:
            fitting = {axis for axis, size in enumerate(output.shape) if size == batch.mask.shape[1]}
            self.token_axes = fitting if self.token_axes is None else fitting & self.token_axes
        if self.is_float and output.size:
            self.low = np.fmin(self.low, np.fmin.reduce(output, axis=None))
            self.high = np.fmax(self.high, np.fmax.reduce(output, axis=None))
            axes = range(output.ndim) if self.unit_sum_axes is None else self.unit_sum_axes
            self.unit_sum_axes = {axis for axis in axes if self._sums_to_one(output, axis)}

    @property
    def shape(self) -> tuple[int | None, ...]:
        seen = set().union(*self.shapes.values())
        if len(set(map(len, seen))) > 1:
            return (None,)
        return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*seen, strict=True))

    @property
    def width(self) -> int:
        """The longest fixed axis of a row: the number of classes, if these are scores."""
        return max((size or 1 for axis, size in enumerate(self.shape) if axis != self.row_axis), default=1)

    @property
    def looks_like_scores(self) -> bool:
        return self._sign_of_scores() is not None

    def _sign_of_scores(self) -> str | None:
        if self.maker in ("Softmax", "LogSoftmax"):
            return f"made by a {self.maker}"
        if "logit" in self.name.lower():
            return "named logits"
        # A language model's logits share a large offset, against which SQNR would pass a ruined model.
        return "a score for each word of the vocabulary" if self._has_words() else None

    def _has_words(self) -> bool:
        return self.shape[2:] == (self.vocabulary,)

    def layout(self, setting: OutputKind | None = None, *, labelled: bool = False, tagged: str = "") -> OutputLayout:
        """`labelled` says that the metric takes this output for class scores, and `tagged` why it is multi-label."""
        if self.unit_sum_axes is not None and np.isnan(self.low) and setting != "ignore":
            raise InputError(
                f"The FP32 model's output {self.name!r} is NaN on every row, so nothing can be compared with it. "
                "Check that the data is prepared as the model expects."
            )
        kind, reason = self._kind(setting, labelled, tagged)
        # Labels do not show it: top-1 accuracy is also reported of models that are read through a sigmoid.
        is_softmax = setting or self.maker == "LogSoftmax" or (len(self.shape) > 2 and (labelled or self._has_words()))
        return OutputLayout(
            name=self.name,
            kind=kind,
            reason=reason,
            is_float=self.is_float,
            shape=self.shape,
            row_axis=self.row_axis,
            token_axis=self._token_axis(),
            class_axis=self._class_axis() if kind in CLASS_SCORES else -1,
            data_dependent=kind != "waveform" and any(len(shapes) > 1 for shapes in self.shapes.values()),
            parts=self.parts if kind == "values" else (),
            may_be_sigmoid=kind == "logits" and not is_softmax,
        )

    def _kind(self, setting: OutputKind | None, labelled: bool, tagged: str) -> tuple[Kind, str]:
        has_classes = self.is_float and self._has_classes()
        scores: Kind = "probabilities" if self._distribution_axes() and self.low >= 0 else "logits"
        if setting == "scores" and not has_classes:
            raise InputError(
                f"Output {self.name!r} is set to `scores`, but it is not floats with two or more classes: "
                "KL divergence would pass any model. Set it to `values`."
            )
        is_bounded = self.low >= 0 and self.high <= 1
        if setting == "sigmoid" and (is_bounded or not self.is_float):
            raise InputError(f"Output {self.name!r} is set to `sigmoid`, but it is not logits. Set it to `values`.")
        if setting == "waveform" and not self.is_float:
            raise InputError(f"Output {self.name!r} is set to `waveform`, but it is not floats. Set it to `exact`.")
        if setting:
            return scores if setting == "scores" else setting, "set in the job"
        if not self.is_float:
            return "exact", "not a float"
        if tagged and not is_bounded and self.maker != "LogSoftmax":
            return "sigmoid", tagged
        if not (labelled or self.looks_like_scores):
            return ("waveform", "a signal far longer than the inputs") if self._is_sound() else ("values", "a float")
        # A softmax over one column, or over sigmoids or cosines, is nearly flat whatever the model does.
        if not has_classes:
            return "values", "one column"
        floor = 0 if self.looks_like_scores else -1
        if scores == "logits" and floor <= self.low and self.high <= 1:
            return "values", "bounded scores that do not sum to 1"
        return scores, self._sign_of_scores() or "scored by the metric"

    def _is_sound(self) -> bool:
        """One channel that swings about 0, whose length varies and is many times that of any input's axis."""
        if [size for axis, size in enumerate(self.shape) if axis != self.row_axis and size != 1] != [None]:
            return False
        # A flattened map of an image's pixels has all these signs too.
        if any(len(shape) > 3 for fed in self.shapes for shape in fed):
            return False
        return self.low < 0 < self.high and all(
            max(shape, default=0) >= LEAST_UPSAMPLING * max(itertools.chain([1], *fed))
            for fed, shapes in self.shapes.items()
            for shape in shapes
        )

    def _has_classes(self) -> bool:
        if not self.shape or self._class_axis() % len(self.shape) == self.row_axis:
            return False
        return self.shape[self._class_axis()] != 1 and any(len(shapes) == 1 for shapes in self.shapes.values())

    def _distribution_axes(self) -> set[int]:
        return {axis for axis in self.unit_sum_axes or () if axis != self.row_axis and self.shape[axis] != 1}

    def _class_axis(self) -> int:
        if axes := self._distribution_axes():
            return max(axes)
        if len(self.shape) < 4 or self.row_axis:
            return -1
        # Scores per pixel: the class axis is the one that does not look like a side of the image.
        first, second, *_ = self.shape[1:]
        before_last, last = self.shape[-2:]
        if last is None or last == before_last:
            return 1
        return -1 if first is None or first == second or last < first else 1

    def _token_axis(self) -> int | None:
        """An axis as long as the mask may be a coincidence, unless it follows the mask's length."""
        one_length = len({tuple(shape[1:] for shape in fed) for fed in self.shapes}) == 1
        for axis in sorted((self.token_axes or set()) - {self.row_axis}):
            if axis < len(self.shape) and (self.shape[axis] is None or (one_length and len(self.shape) > 2)):
                return axis
        return None

    def _sums_to_one(self, output: Array, axis: int) -> bool:
        if self.maker == "LogSoftmax":
            output = np.exp(output)
        elif self.low < 0 or self.high > 1.001:
            return False
        return axis < output.ndim and not (np.abs(output.sum(axis, np.float32) - 1) > 0.01).any()
