"""Spells an Einsum of two operands as a MatMul, so that its weight can be quantized and its attention fused.

"abc,cde->abde"    MatMul(x, W as [c, d * e]), Reshape
"aecd,abcd->acbe"  Transpose both, MatMul
"""

from math import prod
from string import ascii_letters

import numpy as np
import onnx_ir as ir

from calibrant.graph.constants import constant_of, stored_constant, tensor_of
from calibrant.graph.edit import Editor
from calibrant.graph.origins import inherit
from calibrant.graph.scopes import is_op, operand, sole_reader, walk
from calibrant.graph.shapes.dims import Dim
from calibrant.graph.shapes.inference import infer_shapes
from calibrant.graph.shapes.symbolic import Symbolic
from calibrant.passes.lowering.cursor import Lowering
from calibrant.store.objects import Store


def lower_einsum(model: ir.Model, store: Store) -> None:
    if not any(is_op(node, "Einsum") for node in walk(model.graph)):
        return
    editor, known = Editor(model), Symbolic(model)
    for node in walk(model.graph):
        terms = _terms(node, known) if is_op(node, "Einsum") else None
        if terms is not None and (result := _lowered(write := Lowering(editor, node, known), store, *terms)):
            write.finish([result])
        else:
            known.visit(node)
    infer_shapes(model)


def _terms(node: ir.Node, known: Symbolic) -> tuple[list[str], str] | None:
    """A letter for each axis of the operands and the result. None for a diagonal, or a sum within one operand."""
    equation = node.attributes.get_string("equation", "").replace(" ", "")
    left, arrow, result = equation.partition("->")
    shapes = [dims for value in node.inputs if (dims := known.dims(value)) is not None]
    if len(shapes) != len(node.inputs) or len(shapes) > 2:
        return None
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    terms = left.split(",")
    counts = [len(dims) - len(term.replace("...", "")) for term, dims in zip(terms, shapes, strict=True)]
    spare = "".join(letter for letter in ascii_letters if letter not in equation)[: max(counts)]
    terms = [term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, counts, strict=True)]
    result = result.replace("...", spare)
    everything = "".join(terms) + result
    is_plain = all(len(set(term)) == len(term) == len(dims) for term, dims in zip(terms, shapes, strict=True))
    return (terms, result) if is_plain and all(everything.count(letter) > 1 for letter in everything) else None


def _lowered(write: Lowering, store: Store, terms: list[str], result: str) -> ir.Value | None:
    sides = [(operand(write.old, index), term) for index, term in enumerate(terms)]
    if len(sides) == 1:
        return _arranged(write, *sides[0], result)
    if any(value.dtype not in (ir.DataType.FLOAT, None) for value, _ in sides):
        return None
    # The weight goes to the right. Without one, the order that needs no Transpose of the product.
    sides.sort(key=lambda side: (tensor_of(side[0]) is not None, result[-1:] in side[1]))
    (x, left), (other, right) = sides
    batch, rows, columns = (
        "".join(letter for letter in result if (letter in left, letter in right) == where)
        for where in ((True, True), (True, False), (False, True))
    )
    inner = "".join(letter for letter in left if letter not in result)
    first, second = (dict(zip(term, write.known.dims(value) or (), strict=True)) for value, term in sides)
    # An Einsum broadcasts an axis that it sums over, and a MatMul does not.
    if not inner or not all(_may_pair(first[letter], second[letter]) for letter in inner):
        return None
    leading = rows[:-1] + batch + rows[-1:]
    if (weight := constant_of(other)) is None:
        if (len(rows), len(inner), len(columns)) != (1, 1, 1) or first[inner] != second[inner]:
            return None
        turned = _arranged(write, other, right, batch + inner + columns)
        product = write("MatMul", _arranged(write, x, left, leading + inner), turned)
        return _arranged(write, product, leading + columns, result)
    if not weight.size:
        return None
    sizes = dict(zip(right, weight.shape, strict=True))
    depth, widths = prod(sizes[letter] for letter in inner), [sizes[letter] for letter in columns]
    matrix = weight.transpose([right.index(letter) for letter in batch + inner + columns])
    matrix = np.ascontiguousarray(matrix).reshape(*matrix.shape[: len(batch)], depth, prod(widths))
    kept, lone_row = [0] * len(leading), [1] * bool(batch and not rows)
    x = _arranged(write, x, left, leading + inner)
    if len(inner) > 1 or lone_row:
        x = write("Reshape", x, [*kept, *lone_row, depth])
    if right != batch + inner + columns or matrix.shape != weight.shape:
        other = write.editor.constant(stored_constant(store, matrix), f"{other.name}_matrix")
    product = write("MatMul", x, other)
    if len(columns) != 1 or lone_row:
        if leading + columns == result and columns:
            product = _with_bias(write, product, widths)
        product = write("Reshape", product, np.array([*kept, *widths], np.int64))
    return _arranged(write, product, leading + columns, result)


def _may_pair(first: Dim, second: Dim) -> bool:
    return first == second or 1 not in (first, second)


def _arranged(write: Lowering, value: ir.Value, term: str, wanted: str) -> ir.Value:
    return value if term == wanted else write("Transpose", value, perm=[term.index(letter) for letter in wanted])


def _with_bias(write: Lowering, product: ir.Value, widths: list[int]) -> ir.Value:
    """Moves the Add of a bias for each head ahead of the Reshape into heads, where it is part of the layer."""
    result = write.old.outputs[0]
    add = sole_reader(result)
    if add is None or not is_op(add, "Add"):
        return product
    bias = constant_of(add.inputs[add.inputs[0] is result])
    if bias is None or list(bias.shape) != widths:
        return product
    biased = write.node("Add", product, bias.ravel())
    inherit(biased, add)
    write.editor.take_over(add.outputs[0], result)
    return biased.outputs[0]
