import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from calibrant.runtime import timing
from calibrant.runtime.contention import Watch, machine_is_busy
from calibrant.runtime.timing import Race, summarize_rounds


def against(base, others):
    return summarize_rounds([(base, other) for other in others])


def test_a_change_of_pace_that_hits_both_models_changes_nothing():
    speed = summarize_rounds([(0.02, 0.01), (0.05, 0.025), (0.09, 0.045), (0.02, 0.07), *[(0.03, 0.015)] * 4])
    assert speed.speedup == pytest.approx(2)
    assert speed.noise < 0.04


def test_the_times_shown_are_those_of_the_speed_up():
    speed = summarize_rounds([(0.011, 0.02), (0.02, 0.011), (0.012, 0.024)])
    assert (speed.base_ms, speed.other_ms, speed.speedup) == pytest.approx((11, 20, 0.55))


@pytest.mark.parametrize(
    ("others", "passes"),
    [([0.102, 0.102, 0.103], True), ([0.105] * 3, False), ([0.09, 0.105, 0.16], False), ([0.05, 0.2, 0.3], False)],
)
def test_scatter_is_no_excuse_for_a_slower_model(others, passes):
    assert against(0.1, others).reaches(1) is passes


@pytest.mark.parametrize(("others", "is_clear"), [([0.03, 0.06, 0.2], False), ([0.02, 0.02, 0.03], True)])
def test_a_win_within_the_scatter_is_not_claimed_and_is_measured_again(others, is_clear):
    speed = against(0.1, others)
    assert (speed.is_faster, speed.settles(1)) == (is_clear, is_clear)


@pytest.mark.parametrize(
    ("disturbed", "wanted", "opened"), [(False, 0, [4]), (True, 0, [4, 1]), (False, 1e9, [4, 4, 4])]
)
def test_a_disturbed_race_is_run_on_one_thread_and_a_lost_one_in_new_sessions(monkeypatch, disturbed, wanted, opened):
    monkeypatch.setattr(timing.Watch, "was_disturbed", lambda _: disturbed)
    calls, threads = [], []

    def open_base(count):
        threads.append(count)
        return lambda _: calls.append("a")

    speed = Race(open_base, lambda _: lambda _: calls.append("b"), 4).measure([{}], 0.001, wanted)
    assert (threads, speed.busy) == (opened, disturbed)
    turns = [name for name, before in zip(calls, [None, *calls], strict=False) if name != before]
    assert turns[-8:] == ["a", "b"] * 4


def test_a_model_whose_own_threads_wait_is_timed_as_it_runs(monkeypatch):
    monkeypatch.setattr(timing.Watch, "was_disturbed", lambda _: True)
    monkeypatch.setattr(timing, "machine_is_busy", lambda: False)
    threads = []
    speed = Race(*[lambda count: threads.append(count) or (lambda _: None)] * 2, 4).measure([{}], 0.001)
    assert (threads, speed.busy) == ([4, 4], False)


@pytest.mark.parametrize(
    ("others", "hasty", "rounds"),
    [([1, 1, 1], True, 3), ([1, 1, 1], False, 9), ([1, 1.9, 1], True, 9), ([1, 1.2, 1.4, 1.2, 1.2, 1.2], True, 4)],
)
def test_a_hasty_race_ends_once_every_round_shows_the_same_clear_gain(monkeypatch, others, hasty, rounds):
    bursts = [seconds for other in (others * 3)[:9] for seconds in (2, other)]
    monkeypatch.setattr(Race, "_burst", lambda *_: bursts.pop(0))
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: -len(bursts)))
    assert Race(*[lambda _: lambda _: None] * 2, 1).measure([{}], 18, hasty=hasty).is_faster
    assert 9 - len(bursts) // 2 == rounds


@pytest.mark.skipif(not os.access("/proc/self/schedstat", os.R_OK), reason="the system does not tell of waiting")
def test_a_rival_for_the_core_is_seen():
    cores, spin = os.sched_getaffinity(0), [sys.executable, "-c", "print(flush=True)\nwhile True: pass"]
    os.sched_setaffinity(0, [min(cores)])
    with subprocess.Popen(spin, stdout=subprocess.PIPE) as rival:
        try:
            rival.stdout.readline()
            assert machine_is_busy()
            watch = Watch()
            sum(range(5_000_000))
            assert watch.was_disturbed()
        finally:
            rival.kill()
            os.sched_setaffinity(0, cores)
