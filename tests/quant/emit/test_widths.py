"""Idle channels, which give ONNX Runtime's fast kernels the widths that they need."""

import numpy as np
import pytest
from support.datasets import store_dataset
from support.engine import Engine, graph_of, normal
from support.oldest_runtime import assert_runs_in_oldest

from calibrant.gate.depth import Depth, measure_depth
from calibrant.graph.constants import constant_of
from calibrant.quant.emit import step

BLOCK = "a = Conv(x, w, b)  {}  d = Conv<group=24, pads=[1,1,1,1]>(r, k)  {}  y = Conv(h, v)"
WEIGHTS = {"w": (24, 4, 1, 1), "b": (24,), "k": (24, 1, 3, 3), "v": (4, 24, 1, 1), "zero": 0.0, "one": 1.0}
WIDENED = {
    "Relu": ("r = Relu(a)", "h = Relu(d)"),
    "gates": ("r = HardSwish(a)", "s = Sigmoid(d)  h = Mul(d, s)"),
    "Add and Clip": ("r = Relu(a)", "s = Add(d, r)  h = Clip(s, zero, one)"),
    "squeeze-excite": ("r = Relu(a)", "m = GlobalAveragePool(d)  g = HardSigmoid(m)  h = Mul(d, g)"),
}


def filters(emitted):
    return [constant_of(node.inputs[3]) for node in emitted.model.graph if node.op_type == "QLinearConv"]


def assert_widening_changes_no_result(engine, monkeypatch):
    wide = engine.emit()
    monkeypatch.setattr(step, "widen_channels", lambda _: None)
    narrow = engine.emit()
    assert wide.ref != narrow.ref
    np.testing.assert_allclose(wide.run(engine.data)[0], narrow.run(engine.data)[0], atol=1e-6)
    assert_runs_in_oldest(wide)


@pytest.mark.parametrize("name", WIDENED)
def test_a_depthwise_conv_gets_channels_in_sixteens(store, monkeypatch, name):
    engine = Engine(store, graph_of((4, 6, 6), BLOCK.format(*WIDENED[name]), **WEIGHTS), normal(24, 4, 6, 6))
    emitted = engine.emit()
    assert (32, 1, 3, 3) in [each.shape for each in filters(emitted)]
    rows = store_dataset(store, engine.graph, engine.data)
    depth = measure_depth(store, graph=engine.graph, emitted=emitted.ref, plan=engine.plan, fit=engine.fit, rows=rows)
    assert [figure > 20 for figure in Depth.get(store, depth).sqnr_db.values()] == [True] * 3
    assert_widening_changes_no_result(engine, monkeypatch)


@pytest.mark.parametrize(
    ("after", "precisions"),
    [("h = Softmax<axis=1>(d)", {}), ("h = Relu(d)", {"w": "weights"}), ("h = Relu(d)", {"v": "float"})],
)
def test_channels_that_anything_else_counts_stay_as_they_are(store, after, precisions):
    engine = Engine(store, graph_of((4, 6, 6), BLOCK.format("r = Relu(a)", after), **WEIGHTS), normal(24, 4, 6, 6))
    emitted = engine.emit(**precisions)
    assert (24, 1, 3, 3) in [each.shape for each in filters(emitted)]
    assert emitted.sqnr() > 25


@pytest.mark.parametrize("kernel", [(3, 3), (6, 6), (1, 7)])
def test_a_stem_gets_a_fourth_channel_and_still_cannot_saturate(store, monkeypatch, kernel):
    weight = 1 + np.abs(normal(16, 3, *kernel)) ** 3
    engine = Engine(store, graph_of((3, 8, 8), "y = Conv(x, w)", w=weight), normal(24, 3, 8, 8))
    [stem] = filters(engine.emit())
    assert stem.shape == (16, 4, *kernel)
    assert stem.max() > 64
    assert np.abs(np.moveaxis(stem, 1, -1).astype(int).reshape(-1, 2).sum(1)).max() <= 128
    assert_widening_changes_no_result(engine, monkeypatch)
