"""A tiny detector that really detects: it finds coloured squares on black. It comes with each of the common endings."""

import numpy as np
import onnx
from PIL import Image

SIDE, STRIDE, CLASSES = 64, 8, 3
CELLS = (SIDE // STRIDE) ** 2
BOX = 24
_Y, _X = np.divmod(np.arange(CELLS, dtype=np.float32), SIDE // STRIDE)
# Each ending reads `xy` and `wh` [1, 2, cells] in pixels, `offsets` [1, 4, cells], and `logits` and `p` [1, 3, cells].
_CORNERS = """
    reach = Mul(wh, half) low = Sub(xy, reach) high = Add(xy, reach) corners = Concat<axis=1>(low, high)
    best = ReduceMax(p, ones) number = ArgMax<axis=1>(p) kind = Cast<to=1>(number)
    columns = Concat<axis=1>(corners, best, kind) table = Transpose<perm=[0,2,1]>(columns)
"""
_NMS = f"""{_CORNERS}
    boxes = Transpose<perm=[0,2,1]>(corners) triples = NonMaxSuppression(boxes, best, twelve, half, cut)
    kept = Gather<axis=1>(triples, two) found = Gather<axis=1>(table, kept) flat = Squeeze(found, zeros)
"""
_OBJECTS = "objects = ReduceMax(p, ones) kinds = Softmax<axis=1>(logits)"
_RELATIVE = "both = Concat<axis=1>(xy, wh) relative = Div(both, side) boxes = Transpose<perm=[0,2,1]>(relative)"
ENDINGS = {
    "v8": ("float[1,7,64] y", "y = Concat<axis=1>(xy, wh, p)"),
    "pose": ("float[1,10,64] y", "visible = ReduceMax(p, ones) y = Concat<axis=1>(xy, wh, p, xy, visible)"),
    "v5": ("float[1,64,8] y", f"{_OBJECTS} t = Concat<axis=1>(xy, wh, objects, kinds) y = Transpose<perm=[0,2,1]>(t)"),
    "yolox": (
        "float[1,64,8] y",
        f"{_OBJECTS} t = Concat<axis=1>(offsets, objects, kinds) y = Transpose<perm=[0,2,1]>(t)",
    ),
    "detr": (
        "float[1,64,4] scores, float[1,64,4] boxes",
        f"{_RELATIVE} t = Concat<axis=1>(logits, nothing) scores = Transpose<perm=[0,2,1]>(t)",
    ),
    "rt-detr": ("float[1,64,3] scores, float[1,64,4] boxes", f"{_RELATIVE} scores = Transpose<perm=[0,2,1]>(logits)"),
    "topk": (
        "float[1,12,6] y",
        f"{_CORNERS} top, at = TopK(best, twelve) kept = Reshape(at, twelve) y = Gather<axis=1>(table, kept)",
    ),
    "nms": ("float[N,6] y", f"{_NMS} y = Identity(flat)"),
    "padded": (
        "float[1,12,6] y",
        f"{_NMS} long = Concat<axis=1>(found, padding) y = Slice(long, zeros, twelve, ones)",
    ),
    "apart": (
        "int64[N] labels, float[N,4] y, float[N] scores",
        f"{_NMS} y, s, k = Split<axis=1>(flat, widths) scores = Squeeze(s, ones) l = Squeeze(k, ones) "
        "labels = Cast<to=7>(l)",
    ),
}


def detector(ending, *, scale=1.0, order=(0, 1, 2), shift=0.0, bias=-5.0, **metadata):
    """It takes pixels up to `scale`. `order` is the class of each channel, and `shift` moves boxes by so many cells."""
    outputs, nodes = ENDINGS[ending]
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 18]>
        detector (float[1,3,{SIDE},{SIDE}] x) => ({outputs}) {{
            grid = Conv<strides=[{STRIDE},{STRIDE}]>(x, w, b) cells = Reshape(grid, by_cell)
            offsets, logits = Split<axis=1>(cells, box_and_classes) p = Sigmoid(logits)
            within, size = Split<axis=1, num_outputs=2>(offsets)
            place = Add(within, corner) xy = Mul(place, stride) extent = Exp(size) wh = Mul(extent, stride)
            {nodes}
        }}""")
    weight = np.zeros((4 + CLASSES, 3, STRIDE, STRIDE))
    weight[:2], weight[4:] = -0.2, (10 * np.eye(3)[np.argsort(order)] - 2)[..., None, None]
    floats = {
        "w": weight / STRIDE**2 / scale,
        "b": [0.6 + shift, 0.1, *[np.log(BOX / STRIDE)] * 2, *[bias] * CLASSES],
        "corner": [[_X, _Y]],
        "nothing": np.zeros((1, 1, CELLS)),
        "padding": np.zeros((1, 12, 6)),
    } | {"stride": STRIDE, "side": SIDE, "half": 0.5, "cut": 0.4}
    whole = {"by_cell": [1, -1, CELLS], "box_and_classes": [4, CLASSES], "widths": [4, 1, 1]}
    whole |= {"zeros": [0], "ones": [1], "two": 2, "twelve": [12]}
    read = {name for node in model.graph.node for name in node.input}
    for constants, dtype in ((floats, np.float32), (whole, np.int64)):
        arrays = {name: np.array(value, dtype) for name, value in constants.items() if name in read}
        model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in arrays.items())
    onnx.helper.set_model_props(model, metadata)
    return model


def scenes(count, seed=0):
    """Images [count, 3, 64, 64] from 0 to 1 with three squares each, and the boxes and classes that are found there."""
    random = np.random.default_rng(seed)
    images, truths = random.uniform(0, 0.02, (count, 3, SIDE, SIDE)).astype(np.float32), []
    for image in images:
        truths.append([])
        for cell, kind in zip(random.choice(9, 3, replace=False), random.integers(CLASSES, size=3), strict=True):
            top, left = (STRIDE * (1 + 2 * place) for place in divmod(cell, 3))
            image[kind, top : top + STRIDE, left : left + STRIDE] = level = random.uniform(0.7, 1)
            x, y = left + STRIDE * (0.6 - 0.2 * level), top + STRIDE * (0.1 - 0.2 * level)
            truths[-1].append([x - BOX / 2, y - BOX / 2, x + BOX / 2, y + BOX / 2, int(kind)])
    return images, truths


def write_scenes(folder, count, *, seed=0, labelled=False):
    """As PNG files that are twice as large, and with YOLO's labels beside them."""
    folder.mkdir(parents=True)
    for number, (image, truth) in enumerate(zip(*scenes(count, seed), strict=True)):
        pixels = (255 * image).round().astype(np.uint8).transpose(1, 2, 0)
        Image.fromarray(pixels.repeat(2, 0).repeat(2, 1)).save(folder / f"{number:02}.png")
        if labelled:
            lines = [(kind, *np.array([(a + c) / 2, (b + d) / 2, c - a, d - b]) / SIDE) for a, b, c, d, kind in truth]
            np.savetxt(folder / f"{number:02}.txt", lines, "%g")
    return folder
