import numpy as np
import onnx
import onnx_ir as ir
import pytest

from calibrant.gate.weight_share import quantized_share

FLOAT, BYTES, ONE = np.ones((64, 32), np.float32), np.ones((64, 32), np.int8), np.float32(1)
SECOND = "y = MatMul(h, v)"


def graph(body, **weights):
    text = f'<ir_version: 10, opset_import: ["": 21]> g (float[N,64] x) => (float[N,64] y) {{ {body} {SECOND} }}'
    proto = onnx.parser.parse_model(text)
    weights |= {"v": np.ones((32, 192), np.float32)}
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(np.array(w), name) for name, w in weights.items())
    return ir.from_proto(proto)


@pytest.mark.parametrize(
    ("body", "weights", "share"),
    [
        ("h = MatMul(x, w)", {"w": FLOAT}, 0),
        ("h = MatMul(x, w)", {"w": FLOAT.astype(np.float16)}, 0),
        ("h = MatMulInteger(x, w)", {"w": BYTES}, 0.25),
        ("d = DequantizeLinear(w, s) h = MatMul(x, d)", {"w": BYTES, "s": FLOAT[:2]}, 0.25),
        ("d = DequantizeLinear(w, s) h = MatMul(x, d)", {"w": BYTES.astype(np.int16), "s": ONE}, 0),
        ("d = DequantizeLinear(w, s) h = MatMul(x, d)", {"w": BYTES.astype(ir.DataType.INT4.numpy()), "s": ONE}, 0.25),
        ("q = QuantizeLinear(w, s) d = DequantizeLinear(q, s) h = MatMul(x, d)", {"w": FLOAT, "s": ONE}, 0.25),
        ("h = com.microsoft.MatMulNBits<bits=4>(x, w, s)", {"w": np.ones((32, 2, 16), "u1"), "s": FLOAT[:2]}, 0.25),
        ("a = MatMulInteger(x, w) b = MatMul(x, copy) h = Add(a, b)", {"w": BYTES, "copy": FLOAT}, 0),
        ("a = MatMulInteger(x, w) b = MatMulInteger(x, copy) h = Add(a, b)", {"w": BYTES, "copy": BYTES}, 0.25),
        ("h = MatMul(x, w)", {"w": FLOAT, "unread": BYTES}, 0),
    ],
)
def test_the_share_is_counted_in_the_file(body, weights, share):
    assert quantized_share(graph("h = MatMul(x, w)", w=FLOAT), graph(body, **weights)) == share


def test_a_mask_of_bytes_that_the_source_has_too_is_no_quantized_weight():
    masked = graph("p = MatMul(x, w) m = Cast<to=1>(mask) h = Mul(p, m)", w=FLOAT, mask=np.ones((999, 32), "u1"))
    assert quantized_share(masked, masked) == 0
