import tracemalloc

import numpy as np
import onnx
import pytest
from support.graphs import after_passes, assert_same_outputs, load, model_of, operators, outputs_of, random_feeds

from calibrant.errors import InputError
from calibrant.graph.signature import signature_of
from calibrant.modelio import export, limits
from calibrant.modelio.export import model_bytes, write_model
from calibrant.modelio.load import load_model
from calibrant.modelio.locate import locate_model, model_files, sibling
from calibrant.runtime.ort import open_session
from calibrant.store.graphs import get_graph

LAYERS = "g (float[n, {0}] x) => (float[n, {0}] y) {{ a = MatMul(x, u)  b = MatMul(a, v)  y = MatMul(b, w) }}"


def layers(width=63):
    return model_of(LAYERS.format(width), **dict.fromkeys("uvw", (width, width)))


def save_apart(model, path, location="weights.bin"):
    path.parent.mkdir(exist_ok=True)
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    onnx.save(copy, path, save_as_external_data=True, location=location, size_threshold=0)
    return path


def nested_ifs(depth):
    body = "y0 = Neg(x)"
    for level in range(depth):
        body = f"""y{level + 1} = If(c) <then_branch = t () => (float[1] y{level}) {{ {body} }},
            else_branch = e () => (float[1] z) {{ z = Abs(x) }}>"""
    return model_of(f"g (float[1] x, bool c) => (float[1] y{depth}) {{ {body} }}")


def test_external_weights_give_the_same_artifact_and_are_left_alone(store, tmp_path):
    path = save_apart(layers(), tmp_path / "model" / "model.onnx")
    before = {file: file.read_bytes() for file in model_files(path)}
    assert load_model(store, path) == load(store, layers())
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before


def test_weights_changed_under_one_path_give_another_artifact(store, tmp_path):
    path = save_apart(layers(), tmp_path / "model" / "model.onnx")
    before, weights = load_model(store, path), path.with_name("weights.bin")
    weights.write_bytes(bytes(4) + weights.read_bytes()[4:])
    assert load_model(store, path) != before


@pytest.mark.parametrize("ir_version", [3, 8])
def test_weights_listed_as_inputs_are_constants(store, ir_version):
    text = """g (float[1, 2, 3, 3] x, float[2, 2, 1, 1] w, float[2] v) => (float[1, 2, 3, 3] y) {
        a = Conv(x, w)  y = BatchNormalization(a, v, v, v, v) }"""
    source = model_of(text, 8, ir_version, w=(2, 2, 1, 1), v=np.float32([1, 2]))
    graph, feeds = after_passes(store, load(store, source)), random_feeds(source)
    assert [port.name for port in signature_of(get_graph(store, graph)).inputs] == ["x"]
    assert operators(get_graph(store, graph)) == {"Conv": 1}
    assert_same_outputs(outputs_of(store.path(graph), feeds), outputs_of(source, feeds))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not an ONNX model"),
        (layers().SerializeToString()[:20_000], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"PK\x03\x04 a checkpoint", "Export the model to ONNX"),
    ],
    ids=["empty", "truncated", "pointer", "archive"],
)
def test_a_file_that_is_no_model_is_refused(store, tmp_path, content, message):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_model(store, tmp_path / "model.onnx")


def test_a_path_that_is_no_file_is_refused(tmp_path):
    with pytest.raises(InputError, match="has no ONNX file"):
        locate_model(str(tmp_path))
    with pytest.raises(InputError, match="no model file"):
        locate_model(str(tmp_path / "absent.onnx"))


@pytest.mark.parametrize("damage", ["missing", "cut short", "linked out", "named out"])
def test_unusable_external_weights_are_refused(store, tmp_path, damage):
    path = save_apart(layers(), tmp_path / "model" / "model.onnx")
    weights = path.with_name("weights.bin")
    moved = weights.rename(tmp_path / "weights.bin")
    if damage == "cut short":
        weights.write_bytes(moved.read_bytes()[:-1])
    elif damage == "linked out":
        weights.symlink_to(moved)
    elif damage == "named out":
        path.write_bytes(path.read_bytes().replace(b"weights.bin", b"../eigh.bin"))
    with pytest.raises(InputError, match="outside the model's folder" if damage.endswith("out") else damage):
        load_model(store, path)


@pytest.mark.parametrize(
    ("body", "opset", "message"),
    [
        ("q = QuantizeLinear(x, s)  y = DequantizeLinear(q, s)", 17, "already quantized"),
        ("q, k, z = DynamicQuantizeLinear(x)  p = MatMulInteger(q, w)  y = Cast<to = 1>(p)", 17, "already quantized"),
        ("f = Cast<to = 1>(w)  g = Mul(f, s)  y = MatMul(x, g)", 17, "already quantized: it has 8-bit weights"),
        ("y = Relu(x)", 6, "opset 7 or later"),
        ("y = Invented(x)", 17, "does not open in ONNX Runtime.*Invented"),
    ],
)
def test_a_model_that_cannot_be_quantized_is_refused(store, body, opset, message):
    text = f"g (float[n, 32] x) => (float[n, 32] y) {{ {body} }}"
    with pytest.raises(InputError, match=message):
        load(store, model_of(text, opset, s=0.1, w=np.ones((32, 32), np.int8)))


def test_an_input_that_arrives_in_8_bits_is_no_quantized_model(store):
    text = "g (uint8[n, 4] x) => (float[n, 4] y) { a = DequantizeLinear(x, s)  y = MatMul(a, w) }"
    assert operators(get_graph(store, load(store, model_of(text, s=0.1, w=(4, 4)))))["MatMul"] == 1


def test_nesting_is_accepted_up_to_the_limit(store):
    deepest = nested_ifs(limits.MOST_NESTING)
    graph, feeds = after_passes(store, load(store, deepest)), random_feeds(deepest)
    assert_same_outputs(outputs_of(store.path(graph), feeds), outputs_of(deepest, feeds))
    with pytest.raises(InputError, match="more than 16 deep"):
        load(store, nested_ifs(limits.MOST_NESTING + 1))


@pytest.mark.parametrize(("innermost", "message"), [("Neg", "more than 250,000 nodes"), ("my.F40", "calls itself")])
def test_functions_are_counted_without_being_inlined(store, innermost, message):
    header = '<domain: "my", opset_import: ["": 17, "my": 1]>'
    calls = (f"{header} F{i + 1} (x) => (y) {{ a = my.F{i}(x)  y = my.F{i}(a) }}" for i in range(40))
    text = f"g (float[1] x) => (float[1] y) {{ y = my.F40(x) }} {header} F0 (x) => (y) {{ y = {innermost}(x) }}"
    with pytest.raises(InputError, match=message):
        load(store, model_of(text + "".join(calls), imports=', "my": 1'))


def test_a_huge_tensor_is_refused_without_being_made(store):
    text = "g (float[1] x) => (float[1] y) { a = Expand(x, huge)  y = ReduceSum<keepdims = 0>(a, axes) }"
    with pytest.raises(InputError, match="'a' is declared with 1,000,000,000,000 elements"):
        load(store, model_of(text, huge=[1, 10**6, 10**6], axes=[1, 2]))


def test_sparse_weights_are_made_dense_up_to_a_limit(store):
    model = model_of("g (float[1, 2] x) => (float[1, ?] y) { y = MatMul(x, w) }")
    values, places = onnx.numpy_helper.from_array(np.float32([5]), "w"), onnx.numpy_helper.from_array(np.int64([3]))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, places, [2, 2]))
    assert outputs_of(store.path(load(store, model)), {"x": np.float32([[1, 2]])})[0].tolist() == [[0, 10]]
    model.graph.sparse_initializer[0].dims[1] = 2**30
    with pytest.raises(InputError, match="Save them as dense weights"):
        load(store, model)


def test_a_written_model_stands_alone_and_has_no_notes(store, tmp_path):
    graph = after_passes(store, load(store, layers()))
    [file] = write_model(store, graph, tmp_path / "out" / "model.onnx")
    assert list(file.parent.iterdir()) == [file]
    assert file.stat().st_size == model_bytes(store, graph)
    assert b"calibrant." not in file.read_bytes()
    assert_same_outputs(
        outputs_of(onnx.load(file), random_feeds(layers())), outputs_of(layers(), random_feeds(layers()))
    )


def test_past_the_one_file_limit_weights_go_to_a_content_named_file(store, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "ONE_FILE_LIMIT", 20_000)
    graph, feeds = load(store, layers()), random_feeds(layers())
    files = write_model(store, graph, tmp_path / "out" / "model.onnx")
    assert write_model(store, graph, files[0]) == files == model_files(files[0])
    assert files[1].match("model.onnx.*.data")
    assert sum(file.stat().st_size for file in files) == model_bytes(store, graph)
    assert_same_outputs(open_session(files[0]).run(None, feeds), outputs_of(layers(), feeds))
    assert write_model(store, load(store, layers(64)), files[0])[1] != files[1]


def test_loading_rewriting_and_writing_never_hold_the_weights(store, tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(layers(1500), path)
    after_passes(store, load(store, layers()))
    tracemalloc.start()
    try:
        write_model(store, after_passes(store, load_model(store, path)), tmp_path / "out.onnx")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 6


def test_a_file_is_found_beside_the_model_or_above_its_onnx_folder(tmp_path):
    (tmp_path / "tokenizer.json").touch()
    for model in ("model.onnx", "onnx/model.onnx"):
        assert sibling(str(tmp_path / model), "tokenizer.json") == tmp_path / "tokenizer.json"
    assert sibling(str(tmp_path / "other/model.onnx"), "tokenizer.json") is None
