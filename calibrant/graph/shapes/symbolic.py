"""Which axes are provably of equal length.

ONNX's own inference gives up at the first Reshape whose shape is computed. This follows the computation.
"""

from collections import Counter
from collections.abc import Callable

import onnx_ir as ir

from calibrant.graph.operators import (
    BROADCASTING,
    MOST_INTEGERS,
    REDUCING,
    SOFTMAXES,
    UNARY,
    axes_of,
    integers_of,
    measured_axes,
    permutation_of,
    sliced_axes,
)
from calibrant.graph.scopes import input_at, scopes, walk
from calibrant.graph.shapes.block_wise import is_block_product
from calibrant.graph.shapes.contents import Contents, evaluate
from calibrant.graph.shapes.dims import PLACEHOLDERS, Algebra, Dim, Dims, replaced
from calibrant.graph.shapes.fused import caches_of, keeps_shape

QUANTIZING = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear")


class Symbolic:
    """The dims of a model's values, and the contents of its small integer tensors, as they were when it was made."""

    def __init__(self, model: ir.Model) -> None:
        self.algebra = Algebra()
        self._dims: dict[ir.Value, Dims | None] = {}
        self._contents: dict[ir.Value, Contents | None] = {}
        self._named: dict[str, Dim] = {}
        self._untrusted = {*PLACEHOLDERS, *(name for value in model.graph.inputs for name in _repeated_names(value))}
        for value in model.graph.inputs:
            self.dims(value)
        # A body's input may have another length in each iteration, whatever the name.
        for body in scopes(model.graph)[1:]:
            self._untrusted.update(str(dim) for value in body.inputs for dim in value.shape or ())
        for node in walk(model.graph):
            self.visit(node)

    def dims(self, value: ir.Value | None) -> Dims | None:
        if value is None:
            return None
        if value not in self._dims:
            self._dims[value] = None if value.shape is None else tuple(map(self._declared, value.shape))
        return self._dims[value]

    def contents(self, value: ir.Value | None) -> Contents | None:
        """The elements of an integer scalar or vector, with None for any that is not known to be a number or a dim."""
        if value is None:
            return None
        if value not in self._contents:
            numbers = integers_of(value)
            self._contents[value] = None if numbers is None or len(value.shape or ()) > 1 else tuple(numbers)
        return self._contents[value]

    def visit(self, node: ir.Node) -> None:
        """Learns a node's outputs from its inputs. A pass calls this for the nodes that it adds."""
        if keeps_shape(node):
            self._visit_fused(node)
        if is_block_product(node) and (left := self.dims(node.inputs[0])):
            self._dims[node.outputs[0]] = (*left[:-1], node.attributes.get_int("N", 0))
        if node.domain != "" or not node.inputs or not node.outputs:
            return
        first, rule = self.dims(node.inputs[0]), RULES.get(node.op_type)
        found = None if rule is None or first is None else rule(self, node, first)
        for output in node.outputs if node.op_type == "Split" else node.outputs[:1]:
            if found is not None:
                self._dims[output] = self._merged(found, output.shape)
        dims = self.dims(node.outputs[0])
        if dims is not None and len(dims) <= 1:
            contents = evaluate(node, [self.contents(value) for value in node.inputs], first, self.algebra)
            self._contents[node.outputs[0]] = contents if contents and len(contents) <= MOST_INTEGERS else None

    def _visit_fused(self, node: ir.Node) -> None:
        self._dims[node.outputs[0]] = self.dims(node.inputs[0])
        for new, past, present in caches_of(node):
            if (added := self.dims(new)) and (held := self.dims(past)):
                self._dims[present] = replaced(held, 2, self.algebra.sum((held[2], added[1])))

    def _declared(self, dim: int | ir.SymbolicDim) -> Dim:
        if isinstance(dim, int):
            return dim if dim > 0 else self.algebra.unknown()
        if dim.value is None or dim.value in self._untrusted:
            return self.algebra.unknown()
        return self._named.setdefault(dim.value, self.algebra.unknown())

    def _merged(self, found: Dims, declared: ir.Shape | None) -> Dims:
        if declared is None or len(declared) != len(found):
            return found
        for dim, known in zip(declared, found, strict=True):
            if not isinstance(dim, int) and dim.value is not None:
                self._named.setdefault(dim.value, known)
        return tuple(
            dim if isinstance(dim, int) and dim > 0 else known for dim, known in zip(declared, found, strict=True)
        )

    def lengths(self, value: ir.Value | None) -> Dims | None:
        """A tensor that holds a shape, as dims."""
        contents = self.contents(value)
        return None if contents is None else tuple(self.algebra.unknown() if dim is None else dim for dim in contents)


def _repeated_names(value: ir.Value) -> list[str]:
    """An image of `[n, 3, size, size]` is seldom meant to be square."""
    names = Counter(str(dim) for dim in value.shape or () if not isinstance(dim, int))
    return [name for name, times in names.items() if times > 1]


def _all_dims(known: Symbolic, node: ir.Node) -> list[Dims] | None:
    found = [dims for value in node.inputs if (dims := known.dims(value)) is not None]
    return found if len(found) == len(node.inputs) else None


def _broadcast(known: Symbolic, node: ir.Node, first: Dims) -> Dims | None:
    operands = _all_dims(known, node)
    return known.algebra.broadcast_shapes(*operands) if operands else None


def _matmul(known: Symbolic, node: ir.Node, left: Dims) -> Dims | None:
    right = known.dims(node.inputs[1])
    if right is None or min(len(left), len(right)) < 2:
        return None
    return (*known.algebra.broadcast_shapes(left[:-2], right[:-2]), left[-2], right[-1])


def _gemm(known: Symbolic, node: ir.Node, left: Dims) -> Dims | None:
    right = known.dims(node.inputs[1])
    if right is None or len(left) != 2 or len(right) != 2:
        return None
    return left[bool(node.attributes.get_int("transA"))], right[not node.attributes.get_int("transB")]


def _reshape(known: Symbolic, node: ir.Node, source: Dims) -> Dims | None:
    target = known.lengths(input_at(node, 1))
    if target is None:
        return None
    if not node.attributes.get_int("allowzero"):
        target = tuple(source[axis] if dim == 0 and axis < len(source) else dim for axis, dim in enumerate(target))
    if -1 not in target:
        return target
    algebra = known.algebra
    rest = algebra.quotient(algebra.product(source), algebra.product(dim for dim in target if dim != -1))
    return replaced(target, target.index(-1), rest)


def _flatten(known: Symbolic, node: ir.Node, source: Dims) -> Dims:
    axis = node.attributes.get_int("axis", 1)
    return known.algebra.product(source[:axis]), known.algebra.product(source[axis:])


def _squeeze(known: Symbolic, node: ir.Node, source: Dims) -> Dims | None:
    axes = axes_of(node, len(source))
    return None if axes is None else tuple(dim for axis, dim in enumerate(source) if axis not in axes)


def _unsqueeze(known: Symbolic, node: ir.Node, source: Dims) -> Dims | None:
    rank = len(source) + len(node.attributes.get_ints("axes") or integers_of(input_at(node, 1)) or ())
    axes, kept = axes_of(node, rank), iter(source)
    return None if axes is None else tuple(1 if axis in axes else next(kept, 1) for axis in range(rank))


def _reduce(known: Symbolic, node: ir.Node, source: Dims) -> Dims | None:
    axes = axes_of(node, len(source))
    if axes is None or not node.attributes.get_int("keepdims", 1):
        return _squeeze(known, node, source)
    return tuple(1 if axis in axes else dim for axis, dim in enumerate(source))


def _concat(known: Symbolic, node: ir.Node, first: Dims) -> Dims | None:
    parts = _all_dims(known, node)
    if not parts or not first or any(len(part) != len(first) for part in parts):
        return None
    axis = node.attributes.get_int("axis", 0) % len(first)
    shared = tuple(next((dim for dim in dims if isinstance(dim, int)), dims[-1]) for dims in zip(*parts, strict=True))
    return replaced(shared, axis, known.algebra.sum(part[axis] for part in parts))


def _split(known: Symbolic, node: ir.Node, source: Dims) -> Dims | None:
    """The parts may differ in length, so only parts of inferred lengths can share one answer."""
    axis = node.attributes.get_int("axis", 0)
    if not all(part.shape and isinstance(part.shape[axis], int) for part in node.outputs):
        return None
    return replaced(source, axis % len(source), known.algebra.unknown())


def _gather(known: Symbolic, node: ir.Node, source: Dims) -> Dims | None:
    indices = known.dims(node.inputs[1])
    if indices is None or not source:
        return None
    axis = node.attributes.get_int("axis", 0) % len(source)
    return (*source[:axis], *indices, *source[axis + 1 :])


def _gather_nd(known: Symbolic, node: ir.Node, source: Dims) -> Dims | None:
    indices = known.dims(node.inputs[1])
    if not indices or not isinstance(indices[-1], int):
        return None
    return (*indices[:-1], *source[node.attributes.get_int("batch_dims", 0) + indices[-1] :])


def _slice(known: Symbolic, node: ir.Node, source: Dims) -> Dims | None:
    axes = sliced_axes(node, len(source))
    if axes is None:
        return None
    unknown = (None,) * len(axes)
    starts, ends = (known.contents(input_at(node, index)) or unknown for index in (1, 2))
    steps = (1,) * len(axes) if input_at(node, 4) is None else known.contents(node.inputs[4]) or unknown
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=False):
        source = replaced(source, axis, _sliced(known.algebra, source[axis], start, end, step))
    return source


def _sliced(algebra: Algebra, dim: Dim, start: Dim | None, end: Dim | None, step: Dim | None) -> Dim:
    if isinstance(dim, int) and isinstance(start, int) and isinstance(end, int) and step == 1:
        return len(range(dim)[start:end])
    if start != 0 or step != 1 or end is None:
        return algebra.unknown()
    if end == dim or (isinstance(end, int) and end >= 2**31 - 1):
        return dim
    return algebra.clamped(end) if isinstance(dim, int) and dim > 1 else algebra.unknown()


def _expand(known: Symbolic, node: ir.Node, source: Dims) -> Dims | None:
    target = known.lengths(node.inputs[1])
    return None if target is None else known.algebra.broadcast_shapes(source, target)


def _range(known: Symbolic, node: ir.Node, _: Dims) -> Dims | None:
    start, limit, step = (known.contents(value) or (None,) for value in node.inputs)
    if start[0] is None or limit[0] is None or step != (1,) or (isinstance(start[0], int) and start[0] < 0):
        return None
    length = known.algebra.difference(limit[0], start[0])
    return None if length is None else (length,)


def _tile(known: Symbolic, node: ir.Node, source: Dims) -> Dims | None:
    repeats = known.lengths(node.inputs[1])
    return None if repeats is None else tuple(map(known.algebra.product, zip(source, repeats, strict=False)))


def _shape(known: Symbolic, node: ir.Node, source: Dims) -> Dims:
    return (len(source[measured_axes(node)]),)


RULES: dict[str, Callable[[Symbolic, ir.Node, Dims], Dims | None]] = {
    **dict.fromkeys((*UNARY, *SOFTMAXES, "LayerNormalization", "CumSum", "Trilu"), lambda known, node, first: first),
    **dict.fromkeys((*QUANTIZING, "ScatterND"), lambda known, node, first: first),
    **dict.fromkeys(BROADCASTING, _broadcast),
    **dict.fromkeys(REDUCING, _reduce),
    "Concat": _concat,
    "ConstantOfShape": lambda known, node, _: known.lengths(node.inputs[0]),
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": lambda known, node, _: known.dims(node.inputs[1]),
    "GatherND": _gather_nd,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "MatMulInteger": _matmul,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": _shape,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": lambda known, node, source: tuple(source[axis] for axis in permutation_of(node, len(source))),
    "Unsqueeze": _unsqueeze,
}
