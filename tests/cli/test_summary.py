import math

import pytest

from calibrant.cli.summary import print_result
from calibrant.config.loading import load_job
from calibrant.results import Check, Outcome, Result

SIZES = {f"{figure}_{kind}_bytes": 1000 for figure in ("size", "peak_activations") for kind in ("fp32", "int8")}


@pytest.fixture
def summary(tmp_path, capsys):
    def lines(checks, **facts):
        status = "failed" if any(check.is_failure for check in checks) else "passed"
        facts |= {"model": "a.onnx", "target": "ort-cpu", "tracking_uri": "", "metrics": SIZES | {"size_ratio": 1}}
        result = Result.of([Outcome(status=status, checks=checks, **facts)])
        assert Outcome.model_validate_json(result.to_json()).checks == tuple(checks)
        print_result(result, load_job(None, {"model": "a.onnx", "data": "a.npz", "home": tmp_path}), to_stderr=False)
        return capsys.readouterr().out.splitlines()

    return lines


def outputs(name, shares):
    return [
        Check(name=name, passed=share <= 1, message=f"out.{index}: {name}", budget_share=share)
        for index, share in enumerate(shares)
    ]


def test_a_thousand_outputs_take_a_line_for_each_kind_of_check_and_the_worst_leads(summary):
    checks = [*outputs("kl", [0.1] * 999 + [0.2]), *outputs("sqnr", [2] * 300 + [math.inf] + [0.5] * 699)]
    lines = summary(checks, notes=[f"out.{index} is odd." for index in range(1000)])
    assert lines[:3] == [
        "FAILED a.onnx for ort-cpu",
        "FAIL   out.300: sqnr, the worst of 1000 outputs, of which 301 failed",
        "pass   out.999: kl, the worst of 1000 outputs",
    ]
    assert len(lines) < 15 and "note   994 more are in the report and in --json." in lines


def test_a_pass_without_a_speed_up_is_no_plain_pass(summary):
    speed = Check(name="speed", passed=True, message="1.01x", caveat="no speed-up was shown")
    lines = summary([*outputs("kl", [0.9]), speed])
    assert lines[:2] == ["PASSED a.onnx for ort-cpu, but no speed-up was shown", "warn   1.01x"]
