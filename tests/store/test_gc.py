import json
import os
import threading
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from tempfile import mkdtemp

import pytest

from calibrant.config.operations import RetentionOptions
from calibrant.errors import CalibrantError
from calibrant.results import StepUse
from calibrant.store.claims import ClaimingStore
from calibrant.store.gc import DAY_SECONDS, collect_garbage
from calibrant.store.runs import RunRecord, runs_folder, save_run
from calibrant.store.steps import perform
from calibrant.store.verify import stored_refs, verify_store


@pytest.fixture
def store(tmp_path):
    return ClaimingStore(tmp_path)


def make(store, name):
    """A step whose document names a weight of its own and one that all share."""

    def write():
        weights = [store.put_bytes(content, ".bin", "weights/") for content in (name.encode(), b"shared")]
        return store.put_bytes(json.dumps(weights).encode(), ".json")

    return perform(store, "step", {"name": name}, write, "test")


def finish_run(store, name, days_ago):
    """Leaves what a run leaves, dated back."""
    before = set(store.root.rglob("*"))
    step, created = make(store, name), datetime.now(UTC) - timedelta(days=days_ago)
    use = StepUse(name="step", key=step.key, artifact=step.artifact, path=Path(), seconds=0, reused=False)
    save_run(store, RunRecord(id=name, job="j", model="m", target="t", created=created, status="passed", steps=(use,)))
    for path in {*store.root.rglob("*")} - before:
        age(path, days_ago)
    return step.artifact


def age(path, days):
    os.utime(path, (time.time() - days * DAY_SECONDS,) * 2)


def sweep(store, days=None, runs=None, registered=(), **options):
    return collect_garbage(store, RetentionOptions.of(days, runs), lambda: registered, **options)


@pytest.mark.parametrize(
    ("rules", "kept"),
    [
        ({"days": 10}, "cd"),
        ({"runs": 3}, "bcd"),
        ({"days": 2, "runs": 2}, "cd"),
        ({"days": 30, "runs": 1}, "bcd"),
        ({"runs": 1, "registered": ["a"]}, "ad"),
        ({}, "abcd"),
    ],
)
def test_a_run_stays_whole_if_any_rule_keeps_it(store, rules, kept):
    made = {name: finish_run(store, name, days) for name, days in zip("abcd", (40, 20, 5, 1), strict=True)}
    swept = sweep(store, **rules)
    assert "".join(name for name, ref in made.items() if store.is_intact(ref)) == kept
    assert sorted(path.stem for path in runs_folder(store).iterdir()) == list(kept)
    assert len(stored_refs(store)) == swept.kept_artifacts == 2 * len(kept) + 1
    assert verify_store(store).missing == []


def test_a_dry_run_counts_the_same_and_removes_nothing(store):
    finish_run(store, "old", 9)
    files = set(store.root.rglob("*"))
    planned = sweep(store, days=1, dry_run=True)
    assert set(store.root.rglob("*")) == files
    assert planned.freed_bytes == sweep(store, days=1).freed_bytes > 0


def test_what_a_running_flow_reuses_or_writes_is_spared_until_it_ends(store):
    old = finish_run(store, "old", 9)
    with store.lease():
        assert make(store, "old").artifact == old
        fresh, pending = make(store, "fresh").artifact, Path(mkdtemp(dir=store.scratch))
        sweep(store, runs=0)
        assert all(store.path(ref).exists() for ref in (old, fresh, *store.members(old)))
        assert pending.exists()
    for path in store.root.rglob("*"):
        age(path, 1)
    sweep(store, runs=0)
    assert stored_refs(store) == []
    assert [*store.scratch.iterdir(), *store.steps.iterdir(), *store.claims.iterdir()] == []


def test_a_killed_run_keeps_its_steps_for_the_next_attempt(store):
    unrecorded = make(store, "killed").artifact
    sweep(store)
    assert store.is_intact(unrecorded)


def test_sweeps_in_a_loop_never_take_an_artifact_from_under_a_run(store):
    done = threading.Event()

    def sweep_until_done():
        while not done.wait(0.001):
            sweep(store, runs=0)

    sweeper = threading.Thread(target=sweep_until_done)
    sweeper.start()
    try:
        for attempt in range(60):
            with store.lease():
                refs = [make(store, f"step {index}").artifact for index in range(attempt % 3, 4)]
                time.sleep(0.005)
                assert all(store.path(member).exists() for ref in refs for member in store.members(ref))
            time.sleep(0.005 * (attempt % 3))
        assert sweeper.is_alive()
    finally:
        done.set()
        sweeper.join()


def test_files_that_the_store_did_not_name_stay(store, tmp_path):
    foreign = [tmp_path / "notes.txt", store.objects / "mine.onnx", store.scratch / "notes.txt"]
    for path in foreign:
        path.write_text("mine")
        age(path, 400)
    sweep(store, runs=0)
    assert all(path.exists() for path in foreign)


def test_nothing_goes_while_a_run_record_is_unreadable(store):
    ref = finish_run(store, "old", 99)
    (runs_folder(store) / "old.json").write_text("{")
    with pytest.raises(CalibrantError, match=r"old\.json is damaged"):
        sweep(store, runs=0)
    assert store.is_intact(ref)


def test_verify_names_damaged_and_missing_files_and_a_step_mends_them(store):
    first, second = (finish_run(store, name, 1) for name in "ab")
    (changed,), (lost,) = store.members(first) - store.members(second), store.members(second) - store.members(first)
    store.path(changed).chmod(0o644)
    store.path(changed).write_bytes(b"z")
    store.path(lost).unlink()
    found = verify_store(store)
    assert (found.damaged, found.missing) == ([store.path(changed)], [store.path(lost)])
    assert [make(store, name).artifact for name in "ab"] == [first, second]
    found = verify_store(store)
    assert (found.checked, found.damaged, found.missing) == (5, [], [])
