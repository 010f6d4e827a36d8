import numpy as np
import pytest
from support.datasets import store_dataset
from support.gate import normal, put_text

from calibrant.config.quantization import CalibrationOptions, FitOptions, LayerOptions
from calibrant.data.dataset import Dataset
from calibrant.gate.depth import ROWS, Depth, measure_depth
from calibrant.passes.runner import run_pass
from calibrant.quant.calibrate.step import collect_statistics
from calibrant.quant.emit.step import emit
from calibrant.quant.fit.step import fit_layers
from calibrant.quant.plan.step import plan_layers
from calibrant.quant.spec.choice import Choice
from calibrant.runtime.protocol import open_model
from calibrant.targets.table import load_target

# Channels of very different sizes get factors, so the INT8 graph holds rescaled values.
SIZES = np.geomspace(0.1, 10, 16, dtype=np.float32)
CONVS = (
    """g (float[N,16,6,6] x) => (float[N,16,6,6] y) {
        [a] p = Conv(x, wa) q = Relu(p) [b] r = Conv(q, wb) s = Relu(r) [c] y = Conv(s, wc) }""",
    {f"w{name}": (normal(16, 16, seed=seed) * SIZES[:, None])[..., None, None] for seed, name in enumerate("abc")},
    (96, 16, 6, 6),
)
DENSES = (
    """g (float[N,5,16] x) => (float[N,5,16] y) {
        [a] p = MatMul(x, wa) q = Add(p, bias) [b] r = MatMul(q, wb) s = Relu(r) [c] y = MatMul(s, wc) }""",
    {f"w{name}": normal(16, 16, seed=seed) * SIZES for seed, name in enumerate("abc")} | {"bias": 9 * SIZES},
    (96, 5, 16),
)


@pytest.mark.parametrize("target", ["ort-cpu", "tensorrt"])
@pytest.mark.parametrize(("text", "weights", "shape"), [CONVS, DENSES], ids=["convs", "denses"])
def test_every_layer_is_compared_and_the_last_matches_the_models_output(store, target, text, weights, shape):
    graph, table = run_pass(store, graph=put_text(store, text, **weights), name="infer-shapes"), load_target(target)
    rows = store_dataset(store, graph, {"x": normal(*shape)})
    made = {"graph": graph, "plan": plan_layers(store, graph=graph, options=LayerOptions())}
    statistics = collect_statistics(store, **made, rows=rows, options=CalibrationOptions())
    made["fit"] = fit_layers(
        store, **made, statistics=statistics, target=table, precision="static", options=FitOptions()
    )
    choice = Choice(precisions=dict.fromkeys("abc", "static"), reasons={}, sensitivity={}, trials=()).put(store)
    emitted = emit(store, **made, choice=choice, target=table)

    depth = Depth.get(store, measure_depth(store, **made, emitted=emitted, rows=rows)).sqnr_db

    feeds = Dataset(store, rows).typical_batch(ROWS).feeds
    want, got = (open_model(store.path(ref), "onnxruntime")(feeds)[0] for ref in (graph, emitted))
    assert list(depth) == ["a", "b", "c"]
    assert depth["c"] == pytest.approx(10 * np.log10(np.sum(want**2) / np.sum((want - got) ** 2)), abs=0.5)
    assert 25 < depth["b"] < depth["a"] < 60
