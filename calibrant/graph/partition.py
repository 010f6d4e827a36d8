"""Groups of things that are tied together, directly or through others."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components


def label_groups(count: int, left: ArrayLike, right: ArrayLike) -> NDArray[np.int32]:
    """The group of each number below `count`, when `left[i]` is tied to `right[i]`."""
    ends = np.asarray(left, np.intp), np.asarray(right, np.intp)
    ties = coo_array((np.ones(len(ends[0]), bool), ends), shape=(count, count))
    return np.asarray(connected_components(ties, directed=False)[1])


def partition[Member: Hashable](items: Iterable[Member], ties: Iterable[Sequence[Member]]) -> list[list[Member]]:
    """The items, and the members of the ties, in groups. Groups and members come in the order first given."""
    pairs = [(item, item) for item in items] + [(tie[0], member) for tie in ties for member in tie]
    numbers = {member: number for number, member in enumerate(dict.fromkeys(member for _, member in pairs))}
    labels = label_groups(len(numbers), *([numbers[pair[side]] for pair in pairs] for side in (0, 1)))
    groups: dict[int, list[Member]] = {}
    for member, label in zip(numbers, labels.tolist(), strict=True):
        groups.setdefault(label, []).append(member)
    return list(groups.values())
