"""How to read an output: its kind, and which of its axes hold rows, tokens and classes."""

from typing import Literal

import numpy as np

from calibrant.arrays import Array
from calibrant.data.batch import Batch
from calibrant.detection.head import Head
from calibrant.records import Record

Kind = Literal["logits", "probabilities", "sigmoid", "values", "waveform", "exact", "detections", "ignore"]
CLASS_SCORES = ("logits", "probabilities", "sigmoid")


class OutputLayout(Record):
    name: str
    kind: Kind
    reason: str
    """Why it has this kind."""
    is_float: bool
    shape: tuple[int | None, ...]
    """None where batches differ."""
    row_axis: int | None = None
    token_axis: int | None = None
    class_axis: int = -1
    data_dependent: bool = False
    """Whether the data's values, and not only its shape, decide the output's shape."""
    parts: tuple[str, ...] = ()
    """The inputs of a final Concat."""
    may_be_sigmoid: bool = False
    """Whether nothing shows that these logits go through a softmax, so that they must hold up under a sigmoid too."""
    head: Head | None = None
    """On the output that holds a detector's boxes: how it and the other `detections` are read together."""

    @property
    def row_shape(self) -> tuple[int | None, ...]:
        return tuple(size for axis, size in enumerate(self.shape) if axis != self.row_axis)

    def plain_rows_of(self, output: Array, batch: Batch) -> list[Array]:
        """Each real row's share of the output, without the row axis and without padded positions."""
        shares = self._shares(output, batch)
        return shares if self.row_axis is None else [share.squeeze(self.row_axis) for share in shares]

    def rows_of(self, output: Array, batch: Batch) -> list[Array]:
        """Each real row's share with the classes last, and the row axis kept at length 1."""
        return [np.moveaxis(np.atleast_1d(share), self.class_axis, -1) for share in self._shares(output, batch)]

    def _shares(self, output: Array, batch: Batch) -> list[Array]:
        if self.row_axis is None and len(batch) > 1:
            # With no way to tell the rows apart, the output belongs to each of them.
            return [output] * len(batch)
        shares = [output] if self.row_axis is None else np.split(output, output.shape[self.row_axis], self.row_axis)
        if self.token_axis is None or batch.mask is None:
            return shares[: len(batch)]
        masks = batch.mask[: len(batch)] if len(shares) == len(batch.mask) else [batch.mask.any(0)]
        return [share.compress(mask, self.token_axis) for share, mask in zip(shares, masks, strict=False)]


def as_table(share: Array) -> Array:
    """A row's share as [positions, columns]."""
    return share.reshape(-1, share.shape[-1] or 1)


def place_of(part: Array) -> str | None:
    """Where an output's marked elements lie, counting from 0: "columns 4 to 83". None if there are none."""
    if not part.any():
        return None
    spans, elements = [], 1
    for axis, size in enumerate(part.shape):
        marked = np.flatnonzero(np.moveaxis(part, axis, 0).reshape(size, -1).any(1))
        first, last = int(marked[0]), int(marked[-1])
        elements *= last - first + 1
        if last - first + 1 < size:
            span = f"column {first}" if first == last else f"columns {first} to {last}"
            spans.append(span if axis == part.ndim - 1 else f"{span} of axis {axis}")
    return ("some of " if np.count_nonzero(part) < elements else "") + (", ".join(reversed(spans)) or "its columns")
