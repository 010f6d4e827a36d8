import pytest

from calibrant.runtime.timing import compare_speed, summarize_bursts


def test_bursts_that_other_work_slowed_change_nothing():
    speed = summarize_bursts([0.020, 0.020, 0.020, 0.050, 0.090], [0.010, 0.010, 0.070, 0.010, 0.030])
    assert (speed.base_ms, speed.other_ms, speed.speedup) == pytest.approx((20, 10, 2))
    assert speed.noise < 0.04


@pytest.mark.parametrize(
    ("other", "passes"),
    [
        ([0.102, 0.102, 0.103], True),
        ([0.11, 0.11, 0.111], False),
        ([0.11, 0.14, 0.16], True),
        ([0.2, 0.25, 0.3], False),
        ([0.12, 0.4, 0.9], False),
    ],
)
def test_slower_fails_only_beyond_the_noise(other, passes):
    assert summarize_bursts([0.1, 0.1, 0.101], other).reaches(1) is passes


@pytest.mark.parametrize(("other", "settled"), [(0.09, False), (0.02, True)])
def test_a_narrow_win_on_a_busy_machine_is_measured_again(other, settled):
    assert summarize_bursts([0.1, 0.2, 0.3], [other] * 3).settles(1) is settled


def test_the_models_take_turns():
    calls = []
    compare_speed(lambda _: calls.append("a"), lambda _: calls.append("b"), [{}], 0.001)
    turns = [name for name, before in zip(calls, [None, *calls], strict=False) if name != before]
    assert turns == ["a", "b"] * 4
