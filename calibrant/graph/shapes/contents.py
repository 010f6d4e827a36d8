"""Runs the integer arithmetic that exporters write between Shape and Reshape, on dims in place of numbers."""

from collections.abc import Sequence

import onnx_ir as ir

from calibrant.graph.operators import RESHAPING, measured_axes, slices_of
from calibrant.graph.shapes.dims import Algebra, Dim, Dims

Contents = tuple[Dim | None, ...]
WIDE_INTEGERS = (ir.DataType.INT64, ir.DataType.INT32)


def evaluate(node: ir.Node, inputs: Sequence[Contents | None], first: Dims | None, algebra: Algebra) -> Contents | None:
    """The contents of a node's scalar or vector output, given those of its inputs and the dims of the first."""
    op, data = node.op_type, inputs[0]
    if op == "Shape" and first is not None:
        return first[measured_axes(node)]
    if op == "Concat":
        parts = [
            contents if contents is not None else _unknown(value)
            for value, contents in zip(node.inputs, inputs, strict=True)
        ]
        return None if None in parts else tuple(dim for part in parts for dim in part or ())
    if data is None:
        return None
    if op in (*RESHAPING, "Identity"):
        return data
    if op == "Cast" and node.attributes.get_int("to") in WIDE_INTEGERS:
        return data if all(abs(dim) < 2**31 for dim in data if isinstance(dim, int)) else None
    if op == "Not":
        return tuple(int(not flag) if isinstance(flag, int) else None for flag in data)
    if op in ("Gather", "Slice"):
        return pick(node, data, inputs[1])
    if op in ("Add", "Sub", "Mul", "Div", "Equal", "Where") and None not in inputs:
        operands = [contents or () for contents in inputs]
        length = max(map(len, operands))
        columns = zip(*(operand * length if len(operand) == 1 else operand for operand in operands), strict=False)
        return tuple(_element(op, column, algebra) for column in columns)
    return None


def pick(node: ir.Node, data: Contents, indices: Sequence[Dim | None] | None) -> Contents | None:
    """What a Gather or a Slice takes of a vector."""
    if node.op_type == "Gather" and indices is not None:
        return tuple(data[i] if isinstance(i, int) and -len(data) <= i < len(data) else None for i in indices)
    return data[cuts[0]] if node.op_type == "Slice" and (cuts := slices_of(node, 1)) else None


def _unknown(value: ir.Value | None) -> Contents | None:
    if value is None or value.dtype not in WIDE_INTEGERS or value.shape is None or list(value.shape) != [1]:
        return None
    return (None,)


def _element(op: str, operands: Contents, algebra: Algebra) -> Dim | None:
    left, right = operands[-2:]
    if op == "Where":
        return left if operands[0] == 1 else right if operands[0] == 0 else None
    if left is None or right is None:
        return None
    negative = any(isinstance(dim, int) and dim < 0 for dim in operands)
    if op == "Equal":
        are_numbers = isinstance(left, int) and isinstance(right, int)
        return int(left == right) if left == right or negative or are_numbers else None
    if op in ("Add", "Sub"):
        if isinstance(left, int) and isinstance(right, int) and max(abs(left), abs(right)) < 2**30:
            return left + right if op == "Add" else left - right
        if right == 0 or negative:
            return left if right == 0 else None
        return algebra.sum((left, right)) if op == "Add" else algebra.difference(left, right)
    # Dims are never negative, and an unknown must not hide a number that is.
    if negative:
        return None
    return algebra.product((left, right)) if op == "Mul" else algebra.quotient(left, right)
