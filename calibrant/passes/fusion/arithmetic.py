"""Recognizes arithmetic by what it computes, however an exporter ordered and grouped it."""

from collections import defaultdict
from collections.abc import Iterator
from math import isclose
from typing import Any

import onnx_ir as ir

from calibrant.graph.constants import scalar_of
from calibrant.graph.edit import Editor
from calibrant.graph.origins import inherit
from calibrant.graph.scopes import is_op, producer_of, sole_reader

# The coefficient of each term, by the powers of two variables in it.
Polynomial = dict[tuple[int, int], float]

ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow")
MOST_STEPS = 5
# Constants that were once FP16 are this far off.
TOLERANCE = 5e-4


def equals(value: ir.Value | None, wanted: Polynomial, x: ir.Value, y: ir.Value | None = None) -> bool:
    """Whether the value is that polynomial of `x` and `y`."""
    found = _expand(value, x, y, MOST_STEPS)
    return found is not None and found.keys() == wanted.keys() and all(is_near(found[k], wanted[k]) for k in wanted)


def is_near(number: float | None, wanted: float) -> bool:
    return number is not None and isclose(number, wanted, rel_tol=TOLERANCE)


def variable_of(value: ir.Value | None, wanted: Polynomial) -> ir.Value | None:
    """The float `x` of which the value is that polynomial."""
    candidates = [value]
    for _ in range(MOST_STEPS):
        producers = (producer_of(candidate, *ARITHMETIC) for candidate in candidates)
        candidates = list(dict.fromkeys(x for producer in producers if producer is not None for x in producer.inputs))
        for x in candidates:
            if x is not None and x.dtype == ir.DataType.FLOAT and equals(value, wanted, x):
                return x
    return None


def result_of(y: ir.Value, wanted: Polynomial, x: ir.Value) -> ir.Value | None:
    """The value that is that polynomial of `x` and `y`, if `y` is computed for it alone."""
    return next((value for value in _successors(y) if equals(value, wanted, x, y)), None)


def fuse(editor: Editor, result: ir.Value, op: str, inputs: list[ir.Value], **attributes: Any) -> None:
    """Computes the result by one node, which inherits from the nodes between the inputs and the result."""
    last = result.producer()
    assert last is not None
    replaced = [last]
    for node in replaced:
        for value in node.inputs:
            if value is not None and value not in inputs and (producer := value.producer()) is not None:
                replaced += [] if producer in replaced else [producer]
    fused = editor.before(last, f"{result.name}_fused").node(op, *inputs, **attributes)
    inherit(fused, *reversed(replaced))
    editor.take_over(result, fused.outputs[0])


def _successors(value: ir.Value) -> Iterator[ir.Value]:
    for _ in range(MOST_STEPS):
        reader = sole_reader(value)
        if reader is None or not is_op(reader, *ARITHMETIC):
            return
        value = reader.outputs[0]
        yield value


def _expand(value: ir.Value | None, x: ir.Value, y: ir.Value | None, steps: int) -> Polynomial | None:
    if value is None:
        return None
    if value is x or value is y:
        return {(1, 0) if value is x else (0, 1): 1.0}
    if (number := scalar_of(value)) is not None:
        # Broadcasting against a constant of higher rank would add axes.
        return {(0, 0): number} if len(value.shape or ()) <= len(x.shape or ()) else None
    node = producer_of(value, *ARITHMETIC)
    if node is None or steps == 0:
        return None
    left, right = (_expand(operand, x, y, steps - 1) for operand in node.inputs)
    return None if left is None or right is None else _combine(node.op_type, left, right)


def _combine(op: str, left: Polynomial, right: Polynomial) -> Polynomial | None:
    number = right[0, 0] if right.keys() == {(0, 0)} else None
    if op == "Mul":
        return _product(left, right)
    if op == "Div":
        return _product(left, {(0, 0): 1 / number}) if number else None
    if op == "Pow":
        if len(left) > 1 or number not in (2, 3):
            return None
        return _product(left, left if number == 2 else _product(left, left))
    sign = 1 if op == "Add" else -1
    return {powers: left.get(powers, 0) + sign * right.get(powers, 0) for powers in left | right}


def _product(left: Polynomial, right: Polynomial) -> Polynomial:
    product: Polynomial = defaultdict(float)
    for (left_x, left_y), a in left.items():
        for (right_x, right_y), b in right.items():
            product[left_x + right_x, left_y + right_y] += a * b
    return product
