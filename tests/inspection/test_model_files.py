import numpy as np
import onnx
import pytest
from support.flow import tiny_model


def saved(model, name="model.onnx", **options):
    onnx.save(model, name, **options)
    return name


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {text}')


def test_a_model_is_described_without_making_a_home(command, tmp_path):
    facts = command("inspect", saved(tiny_model()), "--json").json
    assert (facts["kind"], facts["nodes"], facts["opset"]) == ("model", 4, 18)
    assert facts["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["batch", 64]}]
    assert facts["operators"] == {"Gemm": 2, "Relu": 1, "Identity": 1}
    assert facts["weight_bytes"] == {"float32": 4 * (65 * 128 + 129 * 8)}
    assert "from 0 to 7" in command("inspect", "model.onnx").stdout
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


@pytest.mark.parametrize(
    ("inputs", "needed"),
    [
        ("int64[N,S] x, int64[N,S] attention_mask", "no tokenizer.json beside"),
        ("float[N,3,32,32] x", "A folder of images"),
        ("float[N,5] x", "'x' as float32 [N, 5]"),
        ("string[N] x", "cannot be fed"),
    ],
)
def test_the_data_that_a_model_needs(command, inputs, needed):
    model = parsed(f"g ({inputs}) => (float[N] y) {{ y = Cast<to=1>(x) }}")
    assert needed in command("inspect", saved(model)).stdout


@pytest.mark.parametrize(("name", "cause"), [("none.onnx", "no model file"), ("cut.onnx", "cut short"), ("a", "home")])
def test_bad_references_are_bad_input(command, tmp_path, name, cause):
    (tmp_path / "cut.onnx").write_bytes(tiny_model().SerializeToString()[:5000])
    done = command("inspect", name, "--json")
    assert (done.code, done.json["status"]) == (2, "error")
    assert cause in done.stderr


def test_where_weights_lie_makes_no_difference(command):
    apart = saved(tiny_model(), "apart.onnx", save_as_external_data=True, location="apart.data", size_threshold=0)
    assert "The graphs are the same" in command("diff", saved(tiny_model()), apart).stdout


def test_one_changed_number_in_a_large_weight_is_found(command):
    model = tiny_model()
    weight = onnx.numpy_helper.to_array(model.graph.initializer[0]).copy()
    weight[-1, -1] = np.nextafter(weight[-1, -1], 9)
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(weight, "w1"))
    diff = command("diff", saved(tiny_model()), saved(model, "other.onnx"), "--json").json
    assert (diff["same"], diff["weights"]["changed"], diff["nodes"]["changed"]) == (False, ["w1"], [])


def test_changes_to_attributes_ports_and_bodies_are_found(command):
    text = """g (float[{n}] x, bool c) => (float[{n}] y) {{ e = Elu<alpha={alpha}>(x) y = If(c) <
        then_branch = a () => (float p) {{ p = {op}(e) }}, else_branch = b () => (float q) {{ q = Neg(e) }}> }}"""
    first, second = parsed(text.format(n=2, alpha=1.0, op="Abs")), parsed(text.format(n=3, alpha=2.0, op="Exp"))
    diff = command("diff", saved(first), saved(second, "other.onnx"), "--json").json
    assert diff["nodes"] == {"removed": ["Abs p"], "added": ["Exp p"], "changed": ["Elu e"]}
    assert diff["operators"] == {"Abs": -1, "Exp": 1}
    assert diff["ports"]["added"] == ["input 'x' as float32 [3]", "output 'y' as float32 [3]"]
