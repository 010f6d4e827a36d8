"""Lengths that are sums, as a cache's is."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.graphs import model_of, operators, rewritten

from calibrant.graph.shapes.dims import Algebra

COUNTS = st.tuples(*[st.integers(0, 2)] * 3)


@given(COUNTS, COUNTS)
def test_sums_are_equal_and_can_be_taken_apart_just_where_their_terms_allow(first, second):
    algebra = Algebra()
    terms = 1, algebra.unknown(), algebra.unknown()

    def total(counts):
        return algebra.sum(term for term, count in zip(terms, counts, strict=True) for _ in range(count))

    rest = np.subtract(first, second).tolist()
    assert (total(first) == total(second)) == (first == second)
    assert algebra.difference(total(first), total(second)) == (total(rest) if min(rest) >= 0 else None)


@pytest.mark.parametrize(("other", "ifs"), [("Add(b, a)", 0), ("Add(a, a)", 1)])
def test_an_if_on_lengths_that_are_always_equal_is_taken(store, other, ifs):
    text = f"""g (float[n] x, float[m] z) => (float[?] y) {{
        a = Shape(x)  b = Shape(z)  joined = Concat<axis=0>(x, z)  length = Shape(joined)  other = {other}
        same = Equal(length, other)  differs = Not(same)
        y = If(differs) <then_branch = t () => (float[?] p) {{ p = Neg(joined) }},
                         else_branch = e () => (float[?] q) {{ q = Relu(joined) }}> }}"""
    feeds = [{"x": np.ones(2, np.float32), "z": np.ones(size, np.float32)} for size in (2, 3)]
    assert operators(rewritten(store, model_of(text), "simplify-shapes", *feeds))["If"] == ifs
