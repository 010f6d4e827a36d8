"""Which variables are held in 8 bits, and which chain ops run on them, given each layer's precision."""

from collections.abc import Collection
from dataclasses import dataclass

from calibrant.quant.plan.chain_rules import RULES
from calibrant.quant.plan.chains import integer_chains
from calibrant.quant.spec.plan import ChainOp, Plan
from calibrant.quant.spec.precision import STATIC, Precisions


@dataclass(frozen=True)
class Region:
    chain_ops: list[ChainOp[int]]
    entries: set[int]
    """Variables that are computed in float and then quantized."""
    native: set[int]
    """Variables that are computed in 8 bits."""
    rounded: set[int]
    """Variables at which a rounding error is made."""
    exits: set[int]
    """Native variables that something reads in float."""


def side_inputs(plan: Plan, read: set[int], written: set[int]) -> set[int]:
    """The shortcuts, which no layer reads, but which would keep a Conv from writing 8 bits.

    A global pool's input is none: OpenVINO would round the means, which are small, to its pixels' steps.
    """
    ops = integer_chains(list(plan.chain_ops), read, written)
    shortcuts = (op for op in ops if op.kind == "add" and written.issuperset(op.inputs) and read.isdisjoint(op.inputs))
    return {op.inputs[-1] for op in shortcuts}


def integer_region(plan: Plan, precisions: Precisions, encoded: Collection[int], *, chains: bool) -> Region:
    static = [layer for layer in plan.layers if precisions[layer.name] == STATIC]
    read = {layer.reads for layer in static if layer.reads is not None}
    written = {layer.writes for layer in static if layer.writes is not None}
    if not chains:
        held = read | {index for index in side_inputs(plan, read, written) if index in encoded}
        return Region([], held, set(), held, set())
    usable = [op for op in plan.chain_ops if all(index in encoded for index in op.values)]
    chain_ops = integer_chains(usable, read, written)
    native = written.union(*(op.outputs for op in chain_ops))
    wanted = read.union(*(op.inputs for op in chain_ops))
    rounded = (wanted - native).union(written, *(op.outputs for op in chain_ops if RULES[op.kind].rescales))
    kept = set(map(id, chain_ops))
    floated = {layer.reads for layer in plan.layers if precisions[layer.name] != STATIC}
    floated.update(index for op in plan.chain_ops if id(op) not in kept for index in op.inputs)
    return Region(
        chain_ops, wanted - native, native, rounded, {each for each in native if each in floated or each not in wanted}
    )
