"""Numbers the values that may be held in 8 bits, and ties layers and chain ops to them."""

import math
from collections import defaultdict

import onnx_ir as ir

from calibrant.graph.partition import partition
from calibrant.graph.scopes import is_op, sole_reader
from calibrant.quant.plan.chain_rules import RULES, match
from calibrant.quant.plan.chains import integer_chains
from calibrant.quant.plan.folding import find_sink
from calibrant.quant.plan.gates import SIGMOID_REACH, is_silu
from calibrant.quant.spec.matrices import input_channels
from calibrant.quant.spec.plan import ChainOp, Clamp, Layer, Variable

ACTIVATIONS = ("leak", "silu", "hardswish")


def assign_variables(
    nodes: list[ir.Node], values: dict[str, ir.Value], layers: list[Layer]
) -> tuple[list[Layer], list[Variable], list[ChainOp[int]]]:
    """`nodes` are those that may become chain ops."""
    kernels = [layer for layer in layers if not (layer.excluded or layer.limit)]
    convs = [layer for layer in kernels if layer.kind == "conv"]
    matched = [op for node in nodes for op in match(node)]
    ranks = {name: len(layer.shape) for layer in convs for name in (layer.input, layer.output)}
    ends = {layer.input for layer in convs}, {layer.output for layer in convs}
    channels = _count_channels(convs, integer_chains(matched, *ends), values, ranks)
    # An activation must not carry the loss of factors from a chain that mixes channels into the next.
    matched = [op for op in matched if op.kind not in ACTIVATIONS or channels.get(op.inputs[0], 1) > 1]
    chain_ops = integer_chains(matched, *ends)
    channels = _count_channels(convs, chain_ops, values, ranks)
    for chain in partition(channels, [each.values for each in chain_ops]):
        ranks |= dict.fromkeys(chain, max(ranks.get(name, 2) for name in chain))
    variables = [
        Variable(
            value=name, axis=1, channels=count, spatial_axes=ranks[name] - 2, matters=_range_that_matters(values[name])
        )
        for name, count in channels.items()
    ]
    widths = {layer.input: input_channels(layer) for layer in kernels if layer.kind == "dense"}
    variables += [Variable(value=name, axis=-1, channels=count) for name, count in widths.items()]
    outputs = {layer.output: layer for layer in kernels}
    readers = {layer.node for layer in kernels}
    for index, variable in enumerate(variables):
        if sink := find_sink(values[variable.value], variable, readers, outputs):
            variables[index] = variable.model_copy(update={"free_factors": sink.factors, "free_shifts": sink.shifts})
    number = {(variable.value, variable.axis): index for index, variable in enumerate(variables)}
    unclamped = {layer.output for layer in convs if not layer.clamp}
    for op in chain_ops:
        if op.kind == "add" and op.clamp and op.clamp.low >= 0:
            for name, other in (op.inputs, op.inputs[::-1]):
                if name in unclamped and sole_reader(values[name]):
                    at = number[name, 1]
                    variables[at] = variables[at].model_copy(update={"added_to": number[other, 1]})

    def tied(layer: Layer) -> Layer:
        if layer.excluded or layer.limit:
            return layer
        if layer.kind == "dense":
            return layer.model_copy(update={"reads": number[layer.input, -1]})
        return layer.model_copy(update={"reads": number[layer.input, 1], "writes": number[layer.output, 1]})

    def numbered(op: ChainOp[str]) -> ChainOp[int]:
        inputs, outputs = (tuple(number[name, 1] for name in names) for names in (op.inputs, op.outputs))
        return ChainOp[int](kind=op.kind, node=op.node, inputs=inputs, outputs=outputs, clamp=op.clamp, port=op.port)

    return list(map(tied, layers)), variables, list(map(numbered, chain_ops))


def _count_channels(
    convs: list[Layer], chain_ops: list[ChainOp[str]], values: dict[str, ir.Value], ranks: dict[str, int]
) -> dict[str, int]:
    """Each value's channels, or 1 throughout a chain in which they cannot be followed."""
    counts = {layer.input: input_channels(layer) for layer in convs}
    counts |= {layer.output: layer.shape[0] for layer in convs}
    lost: set[str] = set()
    for op in chain_ops:
        known = [counts[name] for name in op.inputs if name in counts]
        is_stacked = RULES[op.kind].channels == "stacked"
        derived = max(known, default=0) if not is_stacked else sum(known) if len(op.outputs) == 1 else 0
        for name in op.values:
            shape = values[name].shape
            declared = shape[1] if shape is not None and len(shape) > 2 else None
            counts.setdefault(name, declared if isinstance(declared, int) else derived)
        if not _adds_up(op, counts):
            lost.update(op.values)
    sharers = defaultdict(list)
    for layer in convs:
        sharers[layer.weight].append(layer.input)
    for chain in partition(counts, [*(each.values for each in chain_ops), *sharers.values()]):
        # An Add of two ranks lines up their last axes, and not their channels.
        if not lost.isdisjoint(chain) or len({ranks[name] for name in chain if name in ranks}) > 1:
            counts |= dict.fromkeys(chain, 1)
    return counts


def _adds_up(op: ChainOp[str], counts: dict[str, int]) -> bool:
    inputs, outputs = ([counts[name] for name in names] for names in (op.inputs, op.outputs))
    if RULES[op.kind].channels == "mixed" or 0 in inputs + outputs:
        return False
    return sum(inputs) == sum(outputs) if RULES[op.kind].channels == "stacked" else len({*inputs, *outputs}) == 1


def _range_that_matters(value: ir.Value) -> Clamp | None:
    reader = sole_reader(value)
    if is_op(reader, "HardSwish"):
        return Clamp(low=-3, high=math.inf)
    readers = [node for node, _ in value.uses()]
    if len(readers) == 2 and not value.is_graph_output():
        for gate, product in (readers, readers[::-1]):
            if is_op(product, "Mul") and is_silu(product) and sole_reader(gate.outputs[0]) is product:
                return Clamp(low=-SIGMOID_REACH, high=math.inf)
    if reader is not None and is_op(reader, "HardSigmoid"):
        slope, offset = reader.attributes.get_float("alpha", 0.2), reader.attributes.get_float("beta", 0.5)
        if slope > 0 and 0 <= offset <= 1:
            return Clamp(low=-offset / slope, high=(1 - offset) / slope)
    return None
