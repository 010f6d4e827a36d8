import onnx
import onnx_ir as ir
import pytest
from support.graphs import after_passes, assert_same_outputs, load, model_of, outputs_of, random_feeds

from calibrant.errors import InputError
from calibrant.graph.parts import join, open_parts, split
from calibrant.graph.signature import signature_of
from calibrant.runtime.ort import open_graph, session_run
from calibrant.store.graphs import get_graph, put_graph

# The same names, lengths' names and weight in both.
FILES = {
    "a.onnx": "g (float[n, 8] x) => (float[n, 8] y) { h = MatMul(x, w) y = Relu(h) }",
    "b.onnx": "g (float[n, 8] x, float[n] unread) => (float[n, 8] y, float[8, 8] c) { y = MatMul(x, w) c = Neg(w) }",
}


def joined(store, models):
    return put_graph(store, join({file: get_graph(store, load(store, model)) for file, model in models.items()}))


def test_files_come_back_as_they_were_after_the_passes(store):
    models = {file: model_of(text, w=(8, 8)) for file, text in FILES.items()}
    models["b.onnx"].metadata_props.add(key="author", value="b")
    graph = get_graph(store, after_passes(store, joined(store, models)))
    assert signature_of(graph).leading == signature_of(ir.from_proto(models["a.onnx"]))

    pieces = split(graph)
    for file, source in models.items():
        piece = ir.to_proto(pieces[file])
        onnx.checker.check_model(piece, full_check=True)
        assert signature_of(pieces[file]) == signature_of(ir.from_proto(source))
        assert piece.metadata_props == source.metadata_props
        assert_same_outputs(outputs_of(piece, random_feeds(source)), outputs_of(source, random_feeds(source)))


def test_a_session_runs_the_part_that_is_fed(store):
    models = {file: model_of(text, w=(8, 8)) for file, text in FILES.items()}
    run = open_parts(get_graph(store, joined(store, models)), lambda part: session_run(open_graph(store, part)))
    feeds = random_feeds(models["b.onnx"])
    first, *second = run({f"b.onnx:{name}": feed for name, feed in feeds.items()})
    assert first is None
    assert_same_outputs(second, outputs_of(models["b.onnx"], feeds))


def test_files_of_two_opsets_are_refused(store):
    models = {file: model_of(text, opset, w=(8, 8)) for opset, (file, text) in enumerate(FILES.items(), 17)}
    with pytest.raises(InputError, match=r"b\.onnx has another opset"):
        joined(store, models)


def test_a_name_that_has_the_prefix_already_makes_room(store):
    text = 'g (float[n, 8] x) => (float[n, 8] y) { h = MatMul(x, w) "b.onnx:h" = Relu(h) y = Add(h, "b.onnx:h") }'
    models = {"a.onnx": model_of(FILES["a.onnx"], w=(8, 8)), "b.onnx": model_of(text, w=(8, 8))}
    piece, feeds = ir.to_proto(split(get_graph(store, joined(store, models)))["b.onnx"]), random_feeds(models["b.onnx"])
    assert_same_outputs(outputs_of(piece, feeds), outputs_of(models["b.onnx"], feeds))
