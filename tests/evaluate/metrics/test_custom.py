import sys
from types import ModuleType

import numpy as np
import pytest
from support.gate import Trial, normal
from support.metrics import BLURRED, LABELS, MASK, SENTENCES, TOKENS, W, X, classifier

from calibrant.config.gate import MetricOptions
from calibrant.errors import InputError
from calibrant.evaluate.metrics.custom import metric_source


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes a user's module, under a name that no other test has imported."""
    monkeypatch.chdir(tmp_path)

    def write(body):
        (tmp_path / f"{tmp_path.name}.py").write_text(f"def error(outputs, labels):\n    return {body}\n")
        return {"name": f"{tmp_path.name}:error", "direction": "lower"}

    return write


@pytest.mark.parametrize("reduction", ["", ".mean()"])
def test_a_custom_metric_per_row_or_whole(store, module, reduction):
    metric = module(f"(outputs['y'].argmax(1) != labels){reduction}")
    result = classifier(store, metric=metric).accuracy(w=BLURRED).metric
    errors = [np.mean((X @ weight).argmax(1) != LABELS) for weight in (W, BLURRED)]
    assert [result.base, result.other] == pytest.approx(errors)
    assert 0 < result.loss_low < result.loss == pytest.approx(errors[1] / errors[0] - 1)


def test_a_custom_metric_sees_ragged_rows_without_padding(store, module):
    metric = module("sum(len(row) for row in outputs['y'])")
    assert Trial(store, TOKENS, SENTENCES, {"w": normal(30, 30)}, metric=metric).accuracy().metric.base == MASK.sum()


@pytest.mark.parametrize(("body", "message"), [("outputs['z']", "KeyError"), ("outputs['y']", "one finite number")])
def test_a_broken_custom_metric_is_bad_input(store, module, body, message):
    with pytest.raises(InputError, match=message):
        classifier(store, metric=module(body)).accuracy()


def test_an_edit_to_a_custom_metric_changes_its_digest(module):
    assert metric_source(MetricOptions(**module("1"))) != metric_source(MetricOptions(**module("22")))


def test_a_metric_that_was_edited_since_its_import_runs_its_new_code(store, module):
    scores = [classifier(store, metric=module(body)).accuracy().metric.base for body in ("1", "2")]
    assert scores == [1, 2]


def test_no_stored_result_answers_for_a_function_of_a_notebook(monkeypatch):
    notebook = ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    digests = set()
    for score in (1, 2):
        exec(f"def error(outputs, labels): return {score}", vars(notebook))
        digests.add(metric_source(MetricOptions(name="__main__:error", direction="lower")))
    assert len(digests) == 2
