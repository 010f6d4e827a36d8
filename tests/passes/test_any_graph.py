"""Every pass on random nested graphs, and on the operator tests that ship with ONNX."""

import warnings

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.graphs import assert_same_outputs, load, outputs_of, with_recycled_names
from support.random_graphs import random_model

from calibrant.config.passes import PassOptions
from calibrant.errors import InputError
from calibrant.graph.wiring_check import check_structure
from calibrant.modelio.export import write_model
from calibrant.passes.equivalence import agree
from calibrant.passes.pipeline import pass_names
from calibrant.passes.runner import run_pass
from calibrant.runtime.ort import open_session
from calibrant.store.graphs import get_graph
from calibrant.store.objects import Store

NAMES = pass_names(PassOptions(extra=("merge-matmuls",)))
MOST_NODES = 60


@settings(max_examples=25, derandomize=True, deadline=None)
@given(seed=st.integers(0, 2**32))
def test_each_pass_keeps_outputs_is_idempotent_and_leaves_a_valid_graph(tmp_path_factory, seed):
    store = Store(tmp_path_factory.mktemp("random"))
    model, feeds = random_model(seed)
    expected = [outputs_of(model, each) for each in feeds]
    graph = load(store, with_recycled_names(model))
    for name in NAMES:
        before, graph = graph, run_pass(store, graph=graph, name=name)
        if graph != before:
            assert run_pass(store, graph=graph, name=name) == graph, name
            onnx.checker.check_model(store.path(graph), full_check=True)
            for each, outputs in zip(feeds, expected, strict=True):
                assert_same_outputs(outputs_of(store.path(graph), each), outputs)
    [file] = write_model(store, graph, store.home / "out.onnx")
    assert_same_outputs(open_session(file).run(None, feeds[0]), expected[0])


def operator_tests():
    """For each set of operators, the first test that ONNX Runtime can run. Arguments become constants, as in models."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases()
    covered = set()
    for case in cases:
        model, [(inputs, _), *_] = case.model, case.data_sets
        kinds = frozenset(node.op_type for node in model.graph.node)
        if kinds in covered or len(model.graph.node) > MOST_NODES or not inputs:
            continue
        feeds = {}
        for index, (value, given_input) in enumerate(zip(model.graph.input, inputs, strict=True)):
            content = np.asarray(given_input) if isinstance(given_input, np.generic) else given_input
            if index and isinstance(content, np.ndarray):
                model.graph.initializer.append(onnx.numpy_helper.from_array(content, value.name))
            else:
                feeds[value.name] = content
        try:
            expected = outputs_of(model, feeds)
        except Exception:
            continue
        covered.add(kinds)
        yield case.name, model, feeds, expected


def test_the_passes_keep_the_outputs_of_onnxs_operator_tests(store):
    passed, refusals = 0, []
    for case, model, feeds, expected in operator_tests():
        try:
            graph = load(store, model)
            for name in NAMES:
                graph = run_pass(store, graph=graph, name=name)
        except InputError as error:
            refusals.append(str(error))
            continue
        check_structure(get_graph(store, graph))
        if not agree(expected, outputs_of(store.path(graph), feeds)):
            pytest.fail(f"{case} changed")
        passed += 1
    assert passed > 150
    assert [
        text
        for text in refusals
        if "already quantized" not in text and "Export it with opset 7" not in text and "opset 11 or later" not in text
    ] == []
