import sys

import numpy as np
import pytest
from support.datasets import store_dataset
from support.graphs import load, model_of, operators

from calibrant.config.passes import PassOptions
from calibrant.errors import CalibrantError, InputError
from calibrant.passes.equivalence import check_passes
from calibrant.passes.pipeline import pass_names
from calibrant.passes.runner import pass_version, run_pass
from calibrant.store.graphs import get_graph

PLUGIN = """
from calibrant.passes.contract import Fact, Pass

def _retype(old, new):
    def rewrite(model, store):
        for node in model.graph:
            if node.op_type == old:
                node.op_type = new
    return rewrite

def _rename_input(model, store):
    model.graph.inputs[0].name = "other"

def _misplace(model, store):
    model.graph[-1].append(model.graph[0])

sound = Pass(_retype("Add", "Sum"), needs=(Fact.FOLDED,))
wrong = Pass(_retype("Relu", "Abs"))
renaming = Pass(_rename_input)
misplacing = Pass(_misplace)
careless = Pass(_retype("Add", "Sum"), breaks=(Fact.FOLDED,))
no_pass = _misplace
"""
LAYER = "g (float[n, 64] x) => (float[n, 64] y) { a = MatMul(x, w)  b = Identity(a)  c = Relu(b)  y = Add(c, x) }"


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """An installed package that offers passes."""
    folder = tmp_path / "site" / "my_passes-1.dist-info"
    folder.mkdir(parents=True)
    (folder / "METADATA").write_text("Name: my-passes\nVersion: 1\n")
    names = ("sound", "wrong", "renaming", "misplacing", "careless", "no_pass", "absent")
    (folder / "entry_points.txt").write_text("[calibrant.passes]\n" + "".join(f"{n} = my_passes:{n}\n" for n in names))
    (folder.parent / "my_passes.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(folder.parent)
    yield folder.parent / "my_passes.py"
    sys.modules.pop("my_passes", None)


def checked(store, model, *extra):
    graph = source = load(store, model)
    passes = [(name, graph := run_pass(store, graph=graph, name=name)) for name in pass_names(PassOptions(extra=extra))]
    rows = store_dataset(store, source, {"x": np.random.default_rng(0).normal(size=(4, 64)).astype(np.float32)})
    return get_graph(store, check_passes(store, source=source, passes=passes, rows=rows))


def test_a_users_pass_runs_once_before_the_tidying_passes(store, plugin):
    names = pass_names(PassOptions(extra=("sound", "sound")))
    assert names[-4:] == ("sound", "remove-dead-code", "infer-shapes", "plan-memory")
    assert operators(checked(store, model_of(LAYER, w=(64, 64)), "sound")) == {"MatMul": 1, "Relu": 1, "Sum": 1}


def test_the_pass_that_changed_the_outputs_is_named(store, plugin):
    with pytest.raises(CalibrantError, match="The pass 'wrong' changed the model's outputs"):
        checked(store, model_of(LAYER, w=(64, 64)), "wrong", "sound")


def test_no_pass_is_blamed_for_a_models_random_numbers(store):
    text = "g (float[n, 64] x) => (float[n, 64] y) { a = Identity(x)  r = RandomNormalLike(a)  y = MatMul(r, w) }"
    assert operators(checked(store, model_of(text, w=(64, 64)))) == {"RandomNormalLike": 1, "MatMul": 1}


@pytest.mark.parametrize(("name", "cause"), [("renaming", "inputs or outputs changed"), ("misplacing", "not defined")])
def test_a_broken_graph_is_charged_to_its_pass(store, plugin, name, cause):
    with pytest.raises(CalibrantError, match=f"The pass '{name}' failed.*{cause}"):
        run_pass(store, graph=load(store, model_of(LAYER, w=(64, 64))), name=name)


@pytest.mark.parametrize(
    ("name", "message"),
    [("careless", "after 'careless'"), ("no_pass", "must name a"), ("absent", "cannot be imported")],
)
def test_an_unusable_pass_is_refused_before_anything_runs(plugin, name, message):
    with pytest.raises(InputError, match=message):
        pass_names(PassOptions(extra=(name,)))


def test_editing_a_users_pass_changes_its_version(plugin):
    before = pass_version("sound")
    plugin.write_text(PLUGIN + "\n# edited\n")
    assert pass_version("sound") != before


def test_the_passes_share_one_file_for_a_weight(store):
    checked(store, model_of(LAYER, w=(64, 64)))
    assert len(list(store.objects.glob("*.onnx"))) > 2
    assert [path.stat().st_size for path in (store.objects / "weights").iterdir()] == [64 * 64 * 4]
