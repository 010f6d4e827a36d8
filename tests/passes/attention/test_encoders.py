"""Fused attention in a quantized model."""

import pytest
from support.engine import Engine
from support.graphs import ernie, ernie_rows, operators
from support.oldest_runtime import assert_runs_in_oldest


def test_fused_attention_is_counted_takes_factors_and_runs_in_the_oldest_runtime(store):
    rows = ernie_rows(64)
    engine = Engine(store, ernie(1, every_token=True), rows | {"attention_mask": rows["attention_mask"] | 1})
    emitted = engine.emit()
    assert operators(emitted.model)["MultiHeadAttention"] == 1
    weighted, attention = 8 * 32 * 32, 2 * 12 * 32
    assert emitted.coverage.integer_multiply_share == pytest.approx(weighted / (weighted + attention))
    joined = engine.planned.variables[engine.index("merged0")]
    assert joined.free_factors and joined.free_shifts, "they fold into the layer of the values"
    assert emitted.sqnr() > 25
    assert_runs_in_oldest(emitted, rows)
