import pytest
from pydantic import ValidationError

from calibrant.config.gate import MetricOptions
from calibrant.config.metrics import METRICS
from calibrant.evaluate.metrics.scorer import Scorer, scorer_of


@pytest.mark.parametrize(("name", "message"), [("acuracy", "Choose from"), ("top0", "unknown"), ("a:b", "direction")])
def test_bad_metric_settings(name, message):
    with pytest.raises(ValidationError, match=message):
        MetricOptions(name=name)


@pytest.mark.parametrize(
    ("given", "name"),
    [("Top-1", "accuracy"), ("top_k", "top5"), ("recall@3", "recall3"), ("neighbor-recall", "recall10"), ("F1", "f1")],
)
def test_spellings(given, name):
    assert MetricOptions(name=given).name == name


@pytest.mark.parametrize("name", METRICS)
def test_each_metric_has_a_scorer(name):
    assert issubclass(scorer_of(f"{name}{METRICS[name].k or ''}"), Scorer)
