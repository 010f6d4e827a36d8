"""The speed of `--precision static` on a network of YOLOv8n's shape, in ONNX Runtime.

    python benchmarks/yolov8_shape.py [--out FOLDER]

Its weights and images are random, so it says nothing of accuracy.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from onnx import helper, numpy_helper

import calibrant
from suite.judge import open_model, speedup

SIDE, IMAGES, SECONDS = 640, 32, 6
Map = tuple[str, int]
"""A value and its channels."""


class Network:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []
        self._random = np.random.default_rng(0)

    def node(self, op: str, *inputs: str, outputs: int = 1, **attributes: object) -> list[str]:
        names = [f"value_{len(self.nodes)}_{slot}" for slot in range(outputs)]
        self.nodes.append(helper.make_node(op, inputs, names, **attributes))
        return names

    def constant(self, array: np.ndarray) -> str:
        self.weights.append(numpy_helper.from_array(array.astype(np.float32), f"weight_{len(self.weights)}"))
        return self.weights[-1].name

    def conv(self, x: Map, channels: int, kernel: int = 1, stride: int = 1, *, silu: bool = True) -> Map:
        # Channels differ in size, as trained ones do, so that factors have their cost.
        sizes = self._random.lognormal(0, 0.5, (channels, 1, 1, 1)) / (kernel * np.sqrt(x[1]))
        weight = self.constant(self._random.normal(size=(channels, x[1], kernel, kernel)) * sizes)
        bias = self.constant(self._random.normal(0, 0.5, channels))
        [y] = self.node("Conv", x[0], weight, bias, strides=[stride] * 2, pads=[kernel // 2] * 4)
        return (self.node("Mul", y, *self.node("Sigmoid", y))[0] if silu else y), channels

    def concat(self, *maps: Map) -> Map:
        names, widths = zip(*maps, strict=True)
        return self.node("Concat", *names, axis=1)[0], sum(widths)

    def c2f(self, x: Map, channels: int, blocks: int = 1, *, skips: bool = False) -> Map:
        half = channels // 2
        maps = [(name, half) for name in self.node("Split", self.conv(x, channels)[0], outputs=2, axis=1)]
        for _ in range(blocks):
            y = self.conv(self.conv(maps[-1], half, 3), half, 3)
            maps.append((self.node("Add", y[0], maps[-1][0])[0], half) if skips else y)
        return self.conv(self.concat(*maps), channels)

    def sppf(self, x: Map) -> Map:
        maps = [self.conv(x, x[1] // 2)]
        for _ in range(3):
            maps.append((self.node("MaxPool", maps[-1][0], kernel_shape=[5, 5], pads=[2] * 4)[0], x[1] // 2))
        return self.conv(self.concat(*maps), x[1])

    def doubled(self, x: Map) -> Map:
        return self.node("Resize", x[0], "", self.constant(np.array([1, 1, 2, 2])))[0], x[1]


def yolov8() -> onnx.ModelProto:
    """Up to the raw maps of boxes and classes."""
    net = Network()
    stages = [net.conv(("images", 3), 16, 3, 2)]
    for channels, blocks in ((32, 1), (64, 2), (128, 2), (256, 1)):
        stages.append(net.c2f(net.conv(stages[-1], channels, 3, 2), channels, blocks, skips=True))
    top = net.sppf(stages[4])
    middle = net.c2f(net.concat(net.doubled(top), stages[3]), 128)
    levels = [net.c2f(net.concat(net.doubled(middle), stages[2]), 64)]
    for side in (middle, top):
        levels.append(net.c2f(net.concat(net.conv(levels[-1], levels[-1][1], 3, 2), side), side[1]))
    outputs = [
        (net.conv(net.conv(net.conv(level, width, 3), width, 3), width, silu=False), SIDE // stride)
        for level, stride in zip(levels, (8, 16, 32), strict=True)
        for width in (64, 80)
    ]
    ends = [
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, channels, side, side])
        for (name, channels), side in [(("images", 3), SIDE), *outputs]
    ]
    graph = helper.make_graph(net.nodes, "yolov8", ends[:1], ends[1:], net.weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, help="a folder in which to keep both models")
    kept = parser.parse_args().out
    images = np.random.default_rng(1).random((IMAGES, 3, SIDE, SIDE), np.float32)
    with TemporaryDirectory() as home:
        source, quantized = (Path(kept or home, name) for name in ("fp32.onnx", "int8.onnx"))
        onnx.save(yolov8(), source)
        calibrant.quantize(source, images, precision="static", out=quantized, home=home)
        print(f"Speed-up: {speedup(open_model(source), open_model(quantized), {'images': images[:1]}, SECONDS):.2f}")


if __name__ == "__main__":
    main()
