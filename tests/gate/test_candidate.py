import onnx
import pytest
from support.gate import put_text

from calibrant.errors import InputError
from calibrant.gate.candidate import load_candidate

TEXT = "g (float[N,4] x) => (float[N,4] y) { y = Neg(x) }"


@pytest.mark.parametrize(
    ("old", "new", "side"),
    [("x", "z", "inputs"), ("[N", "[1", "inputs"), ("float", "double", "inputs"), ("y", "z", "outputs")],
)
def test_a_candidate_that_cannot_stand_in_for_the_source_is_bad_input(store, tmp_path, old, new, side):
    other = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {TEXT.replace(old, new)}')
    onnx.save(other, tmp_path / "other.onnx")
    with pytest.raises(InputError, match=f"The candidate's {side} are"):
        load_candidate(store, source=put_text(store, TEXT), path=tmp_path / "other.onnx")
