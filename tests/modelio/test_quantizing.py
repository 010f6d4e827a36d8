"""Awkward graphs from the file to the INT8 model."""

import numpy as np
import pytest
from support.engine import Engine, decibels, normal
from support.graphs import ernie, ernie_rows, model_of, outputs_of, with_recycled_names

from calibrant.quant.spec.fit import Fit
from calibrant.store.documents import get_table


@pytest.mark.parametrize("every_token", [False, True])
def test_an_encoder_with_recycled_names_gets_the_scales_and_outputs_of_its_twin(store, every_token):
    clean, data = ernie(every_token=every_token), ernie_rows(64)
    engines = [Engine(store, model, data, precision="static") for model in (clean, with_recycled_names(clean))]
    scales, twin_scales = (get_table(store, Fit.get(store, engine.fit).scales) for engine in engines)
    assert len(set(scales["variable"].to_pylist())) == len(set(twin_scales["variable"].to_pylist())) >= 8
    assert twin_scales.drop_columns("variable").to_pylist() == scales.drop_columns("variable").to_pylist()
    [result], [of_twin] = (engine.emit().run(data) for engine in engines)
    np.testing.assert_array_equal(of_twin, result)
    real = data["attention_mask"] > 0 if every_token else slice(None)
    assert 20 < decibels(result[real], outputs_of(clean, data)[0][real]) < 80


@pytest.mark.parametrize(
    ("opset", "body", "constants"),
    [
        (13, 'a = Pad(x, p, "")  b = Conv(a, w)  c = Pad(b, p, "")  y = Conv(c, v)', {"p": [0] * 6 + [1, 1]}),
        (9, "a = Conv(x, w)  b = Upsample(a, s)  y = Conv(b, v)", {"s": np.float32([1, 1, 2, 2])}),
        (13, "t = Transpose<perm = [1, 0, 2, 3]>(w)  a = Conv(x, t)  y = Conv(a, v)", {}),
    ],
    ids=["empty names", "old opset", "weight behind a Transpose"],
)
def test_convs_of_an_awkward_file_become_integer_kernels(store, opset, body, constants):
    text = f"g (float[n, 8, 6, 6] x) => (float[n, 8, ?, ?] y) {{ {body} }}"
    model = model_of(text, opset, w=(8, 8, 3, 3), v=(8, 8, 1, 1), **constants)
    emitted = Engine(store, model, normal(32, 8, 6, 6)).emit()
    assert emitted.kernels["QLinearConv"] == 2
    assert emitted.sqnr() > 25


def test_an_fp16_model_near_its_largest_number_keeps_its_ports(store):
    random = np.random.default_rng(0)
    weight = random.normal(0, 0.01, (32, 32)).astype(np.float16)
    model = model_of("g (float16[n, 32] x) => (float16[n, 32] y) { y = MatMul(x, w) }", w=weight)
    data = {"x": random.uniform(-55_000, 55_000, (64, 32)).astype(np.float16)}
    emitted = Engine(store, model, data).emit()
    assert emitted.run(data)[0].dtype == np.float16
    assert 25 < emitted.sqnr() < 60
