"""Which variables must share channel factors, and which a scale too."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from calibrant.graph.partition import label_groups, partition
from calibrant.quant.plan.chain_rules import RULES
from calibrant.quant.spec.plan import ChainOp, Plan


@dataclass(frozen=True)
class ScaleGroup:
    """Variables whose channels meet in integer operators, or in one weight."""

    slots: dict[int, NDArray[np.intp]]
    """For each variable, the place of each channel's factor among the group's."""
    size: int
    scales: list[list[int]]
    """The variables again, in sets that share a scale and zero point."""


def find_scale_groups(plan: Plan, chain_ops: Sequence[ChainOp[int]]) -> list[ScaleGroup]:
    starts = np.cumsum([0, *(variable.channels for variable in plan.variables)])

    def channels(*variables: int) -> NDArray[np.intp]:
        return np.concatenate([np.arange(starts[index], starts[index + 1]) for index in variables])

    sharers = [[each.reads for each in layers if each.reads is not None] for layers in plan.users().values()]
    ties = [(channels(group[0]), channels(other)) for group in sharers for other in group[1:]]
    for op in chain_ops:
        stacked = channels(*op.inputs), channels(*op.outputs)
        if RULES[op.kind].channels == "stacked" and len(stacked[0]) == len(stacked[1]):
            ties.append(stacked)
        else:
            ties += [(channels(op.values[0]), channels(other)) for other in op.values[1:]]
    labels = label_groups(starts[-1], *(np.concatenate([[], *(tie[side] for tie in ties)]) for side in (0, 1)))
    everyone = range(len(plan.variables))
    moved = [op.values for op in chain_ops if not RULES[op.kind].rescales]
    scale_of = {group[0]: group for group in partition(everyone, moved)}
    scale_groups = []
    for variables in partition(everyone, [*(op.values for op in chain_ops), *sharers]):
        used = np.unique(labels[channels(*variables)])
        slots = {index: np.searchsorted(used, labels[channels(index)]) for index in variables}
        scale_groups.append(ScaleGroup(slots, len(used), [scale_of[index] for index in variables if index in scale_of]))
    return scale_groups
