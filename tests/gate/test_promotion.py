import pytest

from calibrant.config.operations import RegistryOptions
from calibrant.evaluate.metrics.scorer import MetricResult
from calibrant.gate.head_to_head import HeadToHead
from calibrant.gate.promotion import decide


def contest(loss=None, strains=(0.5, 0.5)):
    bounds = {"loss": loss, "loss_low": -1, "loss_high": 1, "confidence": 0.95, "rows": 99}
    metric = None if loss is None else MetricResult(name="f1", higher_is_better=True, base=1, other=1 - loss, **bounds)
    return HeadToHead(metric=metric, champion_budget_share=strains[0], challenger_budget_share=strains[1])


@pytest.mark.parametrize(
    ("result", "has_metric", "same_source", "promoted"),
    [
        (contest(0.002), True, False, True),
        (contest(0.003), True, False, False),
        (contest(-0.01, strains=(0.1, 0.9)), True, True, True),
        (contest(0.01, strains=(0.9, 0.1)), True, True, False),
        (contest(strains=(0.5, 0.54)), False, True, True),
        (contest(strains=(0.5, 0.56)), False, True, False),
        (contest(strains=(0, 1e-9)), False, True, True),
        (None, False, False, True),
        (None, True, False, False),
    ],
)
def test_the_metric_decides_and_else_fidelity_to_a_shared_source(result, has_metric, same_source, promoted):
    assert decide(result, RegistryOptions(), has_metric=has_metric, same_source=same_source).promote is promoted
