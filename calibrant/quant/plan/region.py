"""Which variables are held in 8 bits, and which links run on them, given each layer's precision."""

from collections.abc import Collection
from dataclasses import dataclass

from calibrant.quant.plan.chains import integer_passages
from calibrant.quant.plan.scale_groups import RESCALING
from calibrant.quant.spec.plan import Link, Plan
from calibrant.quant.spec.precision import STATIC, Precisions


@dataclass(frozen=True)
class Region:
    links: list[Link]
    entries: set[int]
    """Variables that are computed in float and then quantized."""
    native: set[int]
    """Variables that are computed in 8 bits."""
    rounded: set[int]
    """Variables at which a rounding error is made."""
    exits: set[int]
    """Native variables that something reads in float."""


def integer_region(plan: Plan, precisions: Precisions, encoded: Collection[int], *, chains: bool) -> Region:
    static = [layer for layer in plan.layers if precisions[layer.name] == STATIC]
    read = {layer.reads for layer in static if layer.reads is not None}
    if not chains:
        return Region([], read, set(), read, set())
    written = {layer.writes for layer in static if layer.writes is not None}
    usable = [link for link in plan.links if all(index in encoded for index in (*link.inputs, *link.outputs))]
    links = integer_passages(usable, read, written)
    native = written.union(*(link.outputs for link in links))
    wanted = read.union(*(link.inputs for link in links))
    rounded = (wanted - native).union(written, *(link.outputs for link in links if link.kind in RESCALING))
    kept = set(map(id, links))
    floated = {layer.reads for layer in plan.layers if precisions[layer.name] != STATIC}
    floated.update(index for link in plan.links if id(link) not in kept for index in link.inputs)
    return Region(
        links, wanted - native, native, rounded, {each for each in native if each in floated or each not in wanted}
    )
