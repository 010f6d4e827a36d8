from queue import Queue

from calibrant import progress


def test_a_step_tells_its_count_and_an_estimate_in_a_loop_and_its_time_outside_one():
    now, said = 0, []
    pace = progress.Pace("starting", lambda: now)
    with progress.listening(pace):
        progress.announce("fit")
        now += 30
        for _ in progress.track(range(3), "Rounding", 3):
            said.append(str(pace))
            now += 90
    assert said == ["Rounding: 0 of 3", "Rounding: 1 of 3, about 3 min left", "Rounding: 2 of 3, about 90 s left"]
    assert str(pace) == "fit: 5 min so far"
    assert pace not in progress.listeners


def test_lines_come_while_the_work_itself_is_silent(monkeypatch):
    monkeypatch.setattr(progress, "FIRST_LINE_SECONDS", 0.01)
    lines = Queue()
    with progress.telling(progress.Pace("search"), lines.put):
        assert all(lines.get(timeout=60).startswith("search: ") for _ in range(2))
