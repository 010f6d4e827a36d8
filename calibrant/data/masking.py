"""One way to mark padding, and a row with more or less of it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from calibrant.arrays import Feeds

Real = NDArray[np.bool_]


@dataclass(frozen=True)
class Masking:
    """A row is its arrays by name. Axis 0 has length 1, and axis 1 runs along the tokens."""

    name: str
    keep: float
    hide: float
    followers: dict[str, int]
    """The other arrays that run along the tokens, each with its value under padding."""
    positions: str | None
    """An input that counts the real tokens, if it was made from the mask."""

    @property
    def padding(self) -> dict[str, float]:
        return {**self.followers, self.name: self.hide}

    def real(self, row: Feeds) -> Real:
        real: Real = row[self.name][0] == self.keep
        return real

    def marked(self, row: Feeds, real: Real) -> Feeds:
        made = {self.name: np.where(real, self.keep, self.hide)}
        if self.positions:
            made[self.positions] = np.maximum(real.cumsum() - 1, 0)
        return row | {name: values[None].astype(row[name].dtype) for name, values in made.items()}

    def span(self, row: Feeds) -> NDArray[np.intp]:
        """The positions from the first real token to the last."""
        real = np.flatnonzero(self.real(row))
        return np.arange(real[0], real[-1] + 1)

    def taken(self, row: Feeds, positions: NDArray[np.intp]) -> Feeds:
        return row | {name: row[name][:, positions] for name in self.padding}

    def trimmed(self, row: Feeds) -> Feeds:
        return self.taken(row, self.span(row))

    def padded(self, row: Feeds, length: int, *, left: bool) -> Feeds:
        missing = length - row[self.name].shape[1]
        widths = [(0, 0), (missing, 0) if left else (0, missing)]
        return row | {
            name: np.pad(row[name], widths + [(0, 0)] * (row[name].ndim - 2), constant_values=value)
            for name, value in self.padding.items()
        }
