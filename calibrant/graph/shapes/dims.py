"""Arithmetic on the lengths of axes, known or not."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count

import onnx_ir as ir

MOST_FACTORS = 16
# What exporters write for "any length". Two axes that have one of these need not be equal.
PLACEHOLDERS = ("", "?", "*", "-1", "None", "none", "dynamic", "unknown", "unk")


@dataclass(frozen=True)
class SymbolicDim:
    """A positive number times unknown lengths, such as 12 x batch x sequence."""

    number: int
    unknowns: tuple[int, ...]


# Equal dims are equal on every run. Unequal ones may be either.
Dim = int | SymbolicDim
Dims = tuple[Dim, ...]
# A sum: the number before each product of unknowns.
Terms = Counter[tuple[int, ...]]


class Algebra:
    """Makes unknown lengths, and remembers what is known of each."""

    def __init__(self) -> None:
        self._numbers = count()
        self._broadcasts: dict[frozenset[Dim], Dim] = {}
        self._operands: dict[Dim, frozenset[Dim]] = {}
        self._unclamped: dict[Dim, Dim] = {}
        self._sums: dict[frozenset[tuple[tuple[int, ...], int]], Dim] = {}
        self._terms: dict[Dim, Terms] = {}

    def unknown(self) -> SymbolicDim:
        return SymbolicDim(1, (next(self._numbers),))

    def clamped(self, dim: Dim) -> Dim:
        """The lesser of `dim` and some number above 1, as when position embeddings are cut to the input's length."""
        result = self.unknown()
        self._unclamped[result] = dim
        return result

    def sum(self, dims: Iterable[Dim]) -> Dim:
        """Equal sums are one unknown, so that every layer's cache has the length of the mask."""
        return self._of_terms(sum(map(self._terms_of, dims), Counter()))

    def difference(self, minuend: Dim, subtrahend: Dim) -> Dim | None:
        """None if it could be negative."""
        whole, part = self._terms_of(minuend), self._terms_of(subtrahend)
        return self._of_terms(whole - part) if part <= whole else None

    def _terms_of(self, dim: Dim) -> Terms:
        number, unknowns = _factors(dim)
        return self._terms.get(dim) or Counter({unknowns: number})

    def _of_terms(self, terms: Terms) -> Dim:
        if len(terms) > MOST_FACTORS or terms.total() >= 2**63:
            return self.unknown()
        if len(terms) <= 1:
            return next((_dim(number, list(unknowns)) for unknowns, number in terms.items()), 0)
        total = self._sums.setdefault(frozenset(terms.items()), self.unknown())
        self._terms[total] = terms
        return total

    def product(self, dims: Iterable[Dim]) -> Dim:
        factors = [_factors(dim) for dim in dims]
        number = 1
        for factor, _ in factors:
            number *= factor
        unknowns = sorted(unknown for _, some in factors for unknown in some)
        if len(unknowns) > MOST_FACTORS or number >= 2**63:
            return self.unknown()
        return _dim(number, unknowns)

    def quotient(self, dividend: Dim, divisor: Dim) -> Dim:
        """An unknown, unless the division is exact."""
        (above, upper), (below, lower) = _factors(dividend), _factors(divisor)
        if below <= 0 or above % below or Counter(lower) - Counter(upper):
            return self.unknown()
        return _dim(above // below, sorted((Counter(upper) - Counter(lower)).elements()))

    def broadcast(self, dims: Iterable[Dim]) -> Dim:
        """The length that these broadcast to, on any run that does not fail."""
        operands = {operand for dim in dims if dim != 1 for operand in self._operands.get(dim, (dim,))}
        if numbers := [dim for dim in operands if isinstance(dim, int)]:
            return max(numbers)
        key = frozenset(dim for dim in operands if self._unclamped.get(dim) not in operands)
        if len(key) <= 1:
            return next(iter(key), 1)
        if len(key) > MOST_FACTORS:
            return self.unknown()
        if key not in self._broadcasts:
            self._broadcasts[key] = self.unknown()
            self._operands[self._broadcasts[key]] = key
        return self._broadcasts[key]

    def broadcast_shapes(self, *shapes: Dims) -> Dims:
        rank = max(map(len, shapes))
        return tuple(map(self.broadcast, zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)))


def dimension_of(dimension: int | ir.SymbolicDim) -> int | str | None:
    """None for a length that is neither fixed nor named."""
    if isinstance(dimension, int):
        return dimension if dimension >= 0 else None
    return None if dimension.value in PLACEHOLDERS else dimension.value


def constant_target(source: Dims, result: Dims) -> list[int] | None:
    """A constant shape with which Reshape makes `result` of `source`: 0 copies a length and -1 takes the rest."""
    if 0 in result:
        return None
    target = [
        dim if isinstance(dim, int) else 0 if source[axis : axis + 1] == (dim,) else -1
        for axis, dim in enumerate(result)
    ]
    return target if target.count(-1) <= 1 else None


def replaced(dims: Dims, axis: int, dim: Dim) -> Dims:
    return (*dims[:axis], dim, *dims[axis + 1 :])


def _factors(dim: Dim) -> tuple[int, tuple[int, ...]]:
    return (dim, ()) if isinstance(dim, int) else (dim.number, dim.unknowns)


def _dim(number: int, unknowns: list[int]) -> Dim:
    return SymbolicDim(number, tuple(unknowns)) if unknowns and number else number
