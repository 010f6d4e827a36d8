"""How to read an output: its kind, and which of its axes hold rows, tokens and classes."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from calibrant.data.batch import Batch
from calibrant.store.documents import Record

Kind = Literal["logits", "probabilities", "values", "exact", "ignore"]
CLASS_SCORES = ("logits", "probabilities")


class Layout(Record):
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

    @property
    def row_shape(self) -> tuple[int | None, ...]:
        return tuple(size for axis, size in enumerate(self.shape) if axis != self.row_axis)

    def rows_of(self, output: NDArray[Any], batch: Batch) -> list[NDArray[Any]]:
        """Each real row's share of the output, without padded positions and with the classes last.

        An output with no row axis belongs to every row of its batch.
        """
        if self.row_axis is None:
            return [self._tidy(output, batch, 0, alone=len(batch) == 1)] * len(batch)
        before = (slice(None),) * self.row_axis
        return [self._tidy(output[(*before, slice(row, row + 1))], batch, row) for row in range(len(batch))]

    def _tidy(self, share: NDArray[Any], batch: Batch, row: int, alone: bool = True) -> NDArray[Any]:
        if alone and self.token_axis is not None and batch.mask is not None and not batch.mask[row].all():
            share = share.compress(batch.mask[row], self.token_axis)
        return np.moveaxis(np.atleast_1d(share), self.class_axis, -1)


def as_table(share: NDArray[Any]) -> NDArray[Any]:
    """A row's share as [positions, columns]."""
    return share.reshape(-1, share.shape[-1] or 1)
