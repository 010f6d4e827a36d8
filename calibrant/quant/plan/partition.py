"""Groups of things that are tied together, directly or through others."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from calibrant.graph.disjoint_sets import Groups, Member


def label_groups(count: int, left: ArrayLike, right: ArrayLike) -> NDArray[np.int32]:
    """The group of each of `count` channels, when `left[i]` is tied to `right[i]`: too many for a Python loop."""
    ends = np.asarray(left, np.intp), np.asarray(right, np.intp)
    ties = coo_array((np.ones(len(ends[0]), bool), ends), shape=(count, count))
    return np.asarray(connected_components(ties, directed=False)[1])


def partition(items: Iterable[Member], ties: Iterable[Sequence[Member]]) -> list[list[Member]]:
    """The items in groups, each in the given order."""
    groups = Groups[Member]()
    for tie in (*([item] for item in items), *ties):
        groups.join(*tie)
    return groups.all()
