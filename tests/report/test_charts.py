import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from calibrant.quant.spec.choice import Trial
from calibrant.report import charts, figures
from calibrant.report.account import Scale


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1, max_size=5))
@pytest.mark.parametrize("make", [charts.linear, charts.logarithmic, charts.signed_logarithmic])
def test_any_values_get_a_few_ticks_and_keep_their_order(make, values):
    axis = make("", values)
    places = [axis.place(value, 0, 100) for value in sorted(values)]
    assert places == sorted(places) and places[0] >= 0 and places[-1] <= 100
    assert 2 <= len(axis.ticks) <= charts.MOST_TICKS + 2


def test_trials_that_were_exact_or_gave_nan_lie_at_the_edges():
    trials = [
        Trial(layers={}, predicted_speedup=speed, sqnr_db=0, budget_share=budget_share, accepted=False)
        for speed, budget_share in ((1, 0), (2, math.inf))
    ]
    chart = figures.search_chart(trials)
    assert [chart.y(mark.y) for mark in chart.marks] == [charts.BOTTOM, charts.TOP]
    assert chart.x(1) < chart.x(2)


def test_a_variable_that_was_never_seen_has_only_its_clip_points():
    ends = {"seen_low": math.inf, "seen_high": -math.inf, "clip_low": 0, "clip_high": 1}
    chart = figures.range_chart([Scale(variable="v", **ends, scale=1, zero_point=0, per_channel=False)])
    assert [mark.style for mark in chart.marks] == ["kept"]
