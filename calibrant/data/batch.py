"""What a model is fed in one run."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calibrant.arrays import Array
from calibrant.data.vocabulary import Vocabulary

# The label of a position that does not count, as in PyTorch.
IGNORED_LABEL = -100
# Left, top, right, bottom and class. A crowd, in which nothing counts as found or missed, has -1 less its class.
BOX_COLUMNS = 5


@dataclass(frozen=True, eq=False)
class Batch:
    """`len(batch)` real rows. A fixed batch axis is filled up past them with repeats, which count for nothing."""

    feeds: dict[str, Array]
    rows: NDArray[np.int64]
    """Numbers as the user sees them: lines from 1 in a text file, indices from 0 elsewhere."""
    keys: NDArray[np.uint64]
    """A hash of each row's inputs. Duplicates share it."""
    fed_rows: int
    """The rows that the model is fed, filler included. 1 where it has no batch axis."""
    labels: Array | None = None
    """One for each real row: int64 if all are whole numbers, else float64. Token labels are padded with -100.

    Ragged labels are objects: a `str`, a list of `str`, or a float64 array with a line for each box.
    """
    mask: NDArray[np.bool_] | None = None
    """[batch, sequence], filler included: False where a position is padding. None if there is none."""
    pairs: NDArray[np.int64] | None = None
    """For sentence pairs: an id that exactly two rows of the dataset share. Both have the pair's score as label."""
    groups: NDArray[np.uint64] | None = None
    """For queries with passages: an id that a query's rows share."""
    vocabulary: Vocabulary | None = None

    def label(self, row: int) -> Any:
        assert self.labels is not None
        return self.labels[row]

    def __len__(self) -> int:
        return len(self.rows)
