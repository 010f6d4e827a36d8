"""A folder's way into the store and out again."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from support.flow import tiny_model
from support.folders import contents, write_seq2seq
from support.graphs import after_passes, assert_same_outputs, outputs_of, random_feeds

from calibrant.errors import InputError
from calibrant.modelio.destination import check_destination
from calibrant.modelio.export import model_bytes, write_model
from calibrant.modelio.folder_files import DECODER, ENCODER, MERGED, RECEIPT, WITH_PAST
from calibrant.modelio.load import load_model, load_notes
from calibrant.modelio.locate import model_files, sibling
from calibrant.store.graphs import get_graph


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source/onnx").mkdir(parents=True)
    onnx.save(tiny_model(), tmp_path / "source/onnx/model.onnx", save_as_external_data=True, location="model.onnx_data")
    (tmp_path / "source/tokenizer.json").write_text("{}")
    return tmp_path / "source"


def test_each_file_comes_back_with_its_own_ports_and_results(store, tmp_path):
    source, out = write_seq2seq(tmp_path / "source"), tmp_path / "out"
    graph = after_passes(store, load_model(store, source))
    write_model(store, graph, out)
    assert contents(out).keys() == {*contents(source), RECEIPT}
    assert model_bytes(store, graph) == sum((out / name).stat().st_size for name in (ENCODER, MERGED))
    for file in source.glob("*.onnx"):
        old, new = onnx.load(file), onnx.load(out / file.name)
        onnx.checker.check_model(new, full_check=True)
        assert (new.graph.input, new.graph.output) == (old.graph.input, old.graph.output)
        assert not new.metadata_props
        assert_same_outputs(outputs_of(new, random_feeds(old)), outputs_of(old, random_feeds(old)))
    assert "If" not in {node.op_type for node in onnx.load(out / WITH_PAST).graph.node}


def test_a_file_that_is_only_named_like_a_branch_is_not_written(store, tmp_path):
    source = write_seq2seq(tmp_path / "source")
    other = onnx.load(source / WITH_PAST)
    [keys] = (tensor for tensor in other.graph.initializer if tensor.name == "wk")
    keys.raw_data = (np.frombuffer(keys.raw_data, np.float32) * 1.1).tobytes()
    onnx.save(other, source / WITH_PAST)
    graph = load_model(store, source)
    names = {file.name for file in write_model(store, graph, tmp_path / "out")}
    assert names & {DECODER, WITH_PAST} == {DECODER}
    assert load_notes(get_graph(store, graph))[0].startswith(f"{WITH_PAST} is not in the result")


def test_the_store_holds_all_of_a_folder_and_weights_stay_apart(store, source, tmp_path):
    assert sibling(str(source), "tokenizer.json") == source / "tokenizer.json"
    graph = load_model(store, source)
    source.rename(tmp_path / "gone")
    write_model(store, graph, tmp_path / "out")
    assert contents(tmp_path / "out").keys() == {"onnx/model.onnx", "onnx/model.onnx_data", "tokenizer.json", RECEIPT}
    assert b"{}" in {store.path(member).read_bytes() for member in store.members(graph)}
    feeds = random_feeds(tiny_model())
    assert_same_outputs(outputs_of(tmp_path / "out/onnx/model.onnx", feeds), outputs_of(tiny_model(), feeds))


def test_a_link_does_not_carry_another_file_into_the_result(store, source, tmp_path):
    (tmp_path / "private").touch()
    (source / "config.json").symlink_to(tmp_path / "private")
    with pytest.raises(InputError, match=r"config\.json leads to no file of the model's folder"):
        load_model(store, source)


def test_an_earlier_result_is_replaced_whole_or_not_at_all(store, source, tmp_path, monkeypatch):
    out, other = tmp_path / "results/out", load_model(store, write_seq2seq(tmp_path / "other"))
    write_model(store, load_model(store, source), out)
    before, rename = contents(out), Path.rename

    def failing(path, target):
        if path.name == out.name and target == out:
            raise OSError("full")
        return rename(path, target)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(Path, "rename", failing)
        write_model(store, other, out)
    assert contents(out) == before
    check_destination(out, model_files(source), is_folder=True)
    write_model(store, other, out)
    assert contents(out).keys() == {*contents(tmp_path / "other"), RECEIPT}
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize("name", ["notes.txt", "tokenizer.json", "onnx/mine.onnx", RECEIPT])
def test_a_result_that_the_user_has_changed_is_kept(store, source, tmp_path, name):
    graph, out = load_model(store, source), tmp_path / "out"
    write_model(store, graph, out)
    (out / name).write_text("mine")
    before = contents(out)
    with pytest.raises(InputError, match=f"holds {name}"):
        check_destination(out, [], is_folder=True)
    with pytest.raises(InputError, match=f"holds {name}"):
        write_model(store, graph, out)
    assert contents(out) == before


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("source", "holds the run's inputs"),
        ("source/onnx", "holds the run's inputs"),
        ("link", "holds the run's inputs"),
        ("photos/int8", "inside the run's data"),
        ("documents", "holds letter.txt"),
        ("documents/letter.txt", "names a file"),
        ("int8.onnx", "names a file"),
        ("here", "current folder"),
        ("home/store/int8", "manages"),
    ],
)
def test_refused_as_the_folder_to_write(store, source, tmp_path, monkeypatch, name, message):
    for folder in ("photos", "documents", "here"):
        (tmp_path / folder).mkdir()
    (tmp_path / "documents/letter.txt").touch()
    (tmp_path / "link").symlink_to(source)
    monkeypatch.chdir(tmp_path / "here")
    with pytest.raises(InputError, match=message):
        check_destination(tmp_path / name, [*model_files(source), tmp_path / "photos"], is_folder=True)
