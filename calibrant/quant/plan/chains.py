"""Finds the operators through which a Conv's 8-bit result can reach another Conv without becoming float."""

from calibrant.graph.partition import partition
from calibrant.quant.plan.chain_rules import RULES
from calibrant.quant.spec.plan import ChainOp


def integer_chains[Key: (str, int)](
    ops: list[ChainOp[Key]], conv_inputs: set[Key], conv_outputs: set[Key]
) -> list[ChainOp[Key]]:
    """The chain ops whose inputs are all 8-bit anyway, and whose output a Conv or a global pool reads in the end."""
    while True:
        made = conv_outputs.union(*(op.outputs for op in ops))
        wanted = conv_inputs.union(*(op.inputs for op in ops))
        kept = [
            op
            for op in ops
            if (RULES[op.kind].ends or not wanted.isdisjoint(op.outputs))
            and not made.isdisjoint(op.inputs)
            and all(each in made or each in conv_inputs for each in op.inputs[RULES[op.kind].from_float :])
        ]
        if len(kept) == len(ops):
            break
        ops = kept
    # A value that a loop only hands on keeps itself wanted, with no Conv in its chain.
    chains = partition((), [op.values for op in ops])
    fed = {each for chain in chains if not conv_outputs.isdisjoint(chain) for each in chain}
    return [op for op in ops if op.inputs[0] in fed]
