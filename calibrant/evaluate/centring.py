"""How much of an output varies from row to row. An offset that all rows share makes any SQNR look good."""

import math

import numpy as np

from calibrant.arrays import Array
from calibrant.data.batch import Batch
from calibrant.evaluate.outputs import OutputLayout


class MeanOverRows:
    """The mean of each element where all rows have one shape; else of each column, over all positions."""

    def __init__(self, layout: OutputLayout) -> None:
        self.layout = layout
        shape = layout.row_shape
        if layout.token_axis == len(layout.shape) - 1:
            shape = ()
        elif layout.token_axis is not None or None in shape:
            shape = shape[-1:]
        self._columns = math.prod(size or 1 for size in shape)
        self._total = np.zeros(self._columns)
        self._count, self._power = 0, 0.0

    def add(self, output: Array, batch: Batch) -> None:
        for share in self.layout.rows_of(output, batch):
            table = np.nan_to_num(share.astype(np.float64), copy=False, posinf=0, neginf=0).reshape(-1, self._columns)
            self._total += table.sum(0)
            self._count += len(table)
            self._power += float(np.einsum("ij,ij->", table, table))

    def varying_share(self) -> float:
        """The share of the signal's power that is left once the mean is removed."""
        if not (self._count and self._power):
            return 1.0
        return max(0.0, 1 - float(np.square(self._total).sum()) / self._count / self._power)
