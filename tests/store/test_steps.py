import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from calibrant.config.quantization import FitOptions
from calibrant.records import Ref
from calibrant.store import steps
from calibrant.store.documents import Document
from calibrant.store.steps import lineage, perform, step_key


class Pair(Document):
    part: Ref


@pytest.fixture
def counting(store):
    """A step that never gives the same bytes twice."""
    numbers = itertools.count()
    return lambda: store.put_bytes(str(next(numbers)).encode(), ".bin")


def test_a_known_key_is_reused(store, counting):
    first = perform(store, "fit", {"options": FitOptions()}, counting, "one")
    assert perform(store, "fit", {"options": FitOptions()}, counting, "two") == first
    changed = perform(store, "fit", {"options": FitOptions(ranges="mse")}, counting, "two")
    assert (store.path(changed.artifact).read_text(), changed.maker) == ("1", "two")


def test_a_result_that_has_stopped_holding_is_made_again(store, counting):
    first = perform(store, "search", {}, counting, "busy")
    second = perform(store, "search", {}, counting, "quiet", lambda _, ref: ref != first.artifact)
    assert perform(store, "search", {}, counting, "later") == second != first


def test_the_key_has_the_name_and_the_versions_but_not_the_arguments_order(monkeypatch):
    key = step_key("a", {"x": 1, "y": 2})
    assert key == step_key("a", {"y": 2, "x": 1}) != step_key("b", {"x": 1, "y": 2})
    assert {"calibrant", "onnxruntime", "numpy"} <= set(steps.engine_versions())
    monkeypatch.setitem(steps.engine_versions(), "onnxruntime", "0")
    assert step_key("a", {"x": 1, "y": 2}) != key


@pytest.mark.parametrize("victim", ["member", "artifact", "record"])
@pytest.mark.parametrize("content", [None, b"damaged"])
def test_damage_is_rebuilt(store, victim, content):
    def make():
        return Pair(part=store.put_bytes(b"part", ".bin")).put(store)

    first = perform(store, "step", {}, make, "one")
    path = {
        "member": store.path(Pair.get(store, first.artifact).part),
        "artifact": store.path(first.artifact),
        "record": store.steps / f"{first.key}.json",
    }[victim]
    path.unlink()
    if content:
        path.write_bytes(content)
    second = perform(store, "step", {}, make, "two")
    assert (second.maker, second.artifact, store.is_intact(first.artifact)) == ("two", first.artifact, True)


def test_a_result_that_does_not_last_is_made_again(store, counting):
    def lasting(store, ref):
        return store.path(ref).read_text() != "0"

    made = [perform(store, "speed", {}, counting, "run", lasting).artifact for _ in range(3)]
    assert [store.path(ref).read_text() for ref in made] == ["0", "1", "1"]


def test_a_failure_leaves_no_record(store, counting):
    with pytest.raises(ZeroDivisionError):
        perform(store, "step", {}, lambda: 1 / 0, "one")
    assert perform(store, "step", {}, counting, "two").maker == "two"


def test_runs_at_once_adopt_the_first_writers_result(store, counting):
    together = threading.Barrier(4)

    def run(maker):
        together.wait()
        return perform(store, "costs", {}, counting, maker)

    with ThreadPoolExecutor(4) as threads:
        records = list(threads.map(run, "abcd"))
    assert {store.path(record.artifact).read_text() for record in records} == {"0"}


def test_lineage_goes_through_members_and_past_idle_passes(store, counting):
    def step(name, make, **inputs):
        return perform(store, name, inputs, make, "run").artifact

    model, data = step("load-model", counting), step("load-data", counting)
    step("idle-pass", lambda: model, graph=model)
    step("unrelated", counting, graph=model)
    split = step("split", lambda: Pair(part=counting()).put(store), data=data)
    emitted = step("emit", counting, graph=model, rows=[Pair.get(store, split).part])
    assert [record.name for record in lineage(store, emitted)] == ["load-model", "load-data", "split", "emit"]
