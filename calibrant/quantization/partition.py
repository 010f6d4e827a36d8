"""Groups of things that are tied together, directly or through others."""

from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

Item = TypeVar("Item", bound=Hashable)


def label_groups(count: int, left: ArrayLike, right: ArrayLike) -> NDArray[np.int32]:
    """The group of each of `count` items, when `left[i]` is tied to `right[i]`."""
    ends = np.asarray(left, np.intp), np.asarray(right, np.intp)
    ties = coo_array((np.ones(len(ends[0]), bool), ends), shape=(count, count))
    return np.asarray(connected_components(ties, directed=False)[1])


def partition(items: Iterable[Item], ties: Iterable[Sequence[Item]]) -> list[list[Item]]:
    """The items in groups, each in the given order. Members of a tie that are not items are ignored."""
    number = {item: index for index, item in enumerate(items)}
    known = ([number[item] for item in tie if item in number] for tie in ties)
    pairs = np.array([(tie[0], other) for tie in known for other in tie[1:]], np.intp).reshape(-1, 2)
    groups: dict[int, list[Item]] = {}
    for item, label in zip(number, label_groups(len(number), pairs[:, 0], pairs[:, 1]), strict=True):
        groups.setdefault(label, []).append(item)
    return list(groups.values())
