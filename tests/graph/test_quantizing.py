"""Awkward graphs from the file to the INT8 model."""

import numpy as np
import onnx
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.datasets import store_dataset
from support.graphs import after_passes, ernie, ernie_rows, load, model_of, operators, outputs_of, with_recycled_names
from support.random_graphs import random_model

from calibrant.calibrate.collection import collect_statistics
from calibrant.calibrate.statistics import merge_statistics
from calibrant.config.quantization import CalibrationOptions, FitOptions, LayerOptions
from calibrant.graph.export import write_model
from calibrant.quantization.emission import emit
from calibrant.quantization.fit import Fit, Fitted
from calibrant.quantization.fitting import fit_layers
from calibrant.quantization.layers import find_layers
from calibrant.quantization.plan import Plan
from calibrant.quantization.planning import plan_layers
from calibrant.runtime.ort import open_session
from calibrant.search.choice import Choice
from calibrant.search.ladder import top_rungs
from calibrant.store.graphs import get_graph
from calibrant.store.store import Store
from calibrant.targets.table import load_target


def quantized(store, graph, data):
    """The INT8 graph with every layer static that can be, and its table of scales."""
    target, plan = load_target("ort-cpu"), plan_layers(store, graph=graph, options=LayerOptions())
    rows = store_dataset(store, graph, data)
    shard = collect_statistics(store, graph=graph, plan=plan, rows=rows, options=CalibrationOptions())
    statistics = merge_statistics(store, shards=[shard])
    fit = fit_layers(
        store, graph=graph, plan=plan, statistics=statistics, target=target, precision="static", options=FitOptions()
    )
    rungs = top_rungs(Plan.get(store, plan), Fitted.get(store, fit), "static")
    choice = Choice(rungs=rungs, reasons={}, sensitivity={}, trials=()).put(store)
    emitted = emit(store, graph=graph, plan=plan, fit=fit, choice=choice, target=target)
    return emitted, pq.read_table(store.path(Fit.get(store, fit).scales))


def deployed(store, emitted, feeds):
    [file] = write_model(store, emitted, store.home / "int8.onnx")
    onnx.checker.check_model(file, full_check=True)
    return open_session(file).run(None, feeds)


def decibels(actual, expected):
    signal = np.float64(expected)
    return 10 * np.log10((np.sum(signal**2) + 1e-9) / (np.sum((actual - signal) ** 2) + 1e-20))


@pytest.mark.parametrize("every_token", [False, True])
def test_an_encoder_with_recycled_names_gets_the_scales_and_outputs_of_its_twin(store, every_token):
    clean, data = ernie(every_token=every_token), ernie_rows(64)
    (emitted, scales), (twin, twin_scales) = (
        quantized(store, after_passes(store, load(store, model)), data) for model in (clean, with_recycled_names(clean))
    )
    assert len(set(scales["variable"].to_pylist())) == len(set(twin_scales["variable"].to_pylist())) >= 8
    assert twin_scales.drop_columns("variable").to_pylist() == scales.drop_columns("variable").to_pylist()
    [result] = deployed(store, emitted, data)
    np.testing.assert_array_equal(deployed(store, twin, data)[0], result)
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
    data = {"x": np.random.default_rng(0).normal(size=(32, 8, 6, 6)).astype(np.float32)}
    emitted, _ = quantized(store, after_passes(store, load(store, model)), data)
    assert operators(get_graph(store, emitted))["QLinearConv"] == 2
    assert decibels(deployed(store, emitted, data)[0], outputs_of(model, data)[0]) > 25


def test_an_fp16_model_near_its_largest_number_keeps_its_ports(store):
    random = np.random.default_rng(0)
    weight = random.normal(0, 0.01, (32, 32)).astype(np.float16)
    model = model_of("g (float16[n, 32] x) => (float16[n, 32] y) { y = MatMul(x, w) }", w=weight)
    data = {"x": random.uniform(-55_000, 55_000, (64, 32)).astype(np.float16)}
    emitted, _ = quantized(store, after_passes(store, load(store, model)), data)
    [result] = deployed(store, emitted, data)
    assert result.dtype == np.float16
    assert 25 < decibels(result, outputs_of(model, data)[0]) < 60


@settings(max_examples=12, derandomize=True, deadline=None)
@given(seed=st.integers(0, 2**32))
def test_an_emitted_random_graph_loads_and_agrees_with_its_unoptimized_run(tmp_path_factory, seed):
    store = Store(tmp_path_factory.mktemp("random"))
    model, feeds = random_model(seed, named_axes=False)
    graph = after_passes(store, load(store, with_recycled_names(model)))
    if find_layers(get_graph(store, graph).graph):
        emitted, _ = quantized(store, graph, {name: np.stack([each[name] for each in feeds]) for name in feeds[0]})
        for each in feeds:
            runs = deployed(store, emitted, each), outputs_of(store.path(emitted), each), outputs_of(model, each)
            for optimized, plain, expected in zip(*runs, strict=True):
                assert decibels(optimized, plain) > 25
                assert decibels(optimized, expected) > 5
