"""Random float graphs with nested If, Loop and Scan, made of what the passes look for."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

MOST_DEPTH = 2


def random_model(seed, steps=10, named_axes=True):
    """A model, and feeds that take each way through its branches."""
    random = np.random.default_rng(seed)
    shape = tuple(random.choice([3, 3, 3, 1, 2, 4], 4).tolist())
    maker = _Maker(random, opset=int(random.choice([13, 17, 18, 21])))
    scope = _Scope(maker, [("x", shape)], depth=0)
    scope.grow(steps)
    ends = dict.fromkeys([scope.values[-1], scope.pick()])
    outputs = [_declared(scope.add("Identity", [name], sizes)[0], [None] * len(sizes)) for name, sizes in ends]
    named = [f"axis{axis}" if named_axes and random.random() < 0.3 else size for axis, size in enumerate(shape)]
    inputs = [_declared("x", named), _declared("flag", [], TensorProto.BOOL), _declared("trips", [], TensorProto.INT64)]
    graph = helper.make_graph(scope.nodes, "random", inputs, outputs, maker.weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", maker.opset)], ir_version=10)
    x = random.normal(size=shape).astype(np.float32)
    return model, [
        {"x": x, "flag": np.array(flag), "trips": np.array(trips)} for flag, trips in ((True, 1), (False, 2))
    ]


def _declared(name, shape, dtype=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, dtype, shape)


def _with(shape, axis, size):
    return (*shape[:axis], size, *shape[axis + 1 :])


class _Maker:
    def __init__(self, random, opset):
        self.random, self.opset, self.weights, self.count = random, opset, [], 0

    def name(self):
        self.count += 1
        return f"v{self.count}"


class _Scope:
    """Each `step_` method takes a value's name and shape, and returns those of a new one."""

    def __init__(self, maker, values, depth):
        self.maker, self.random, self.values, self.depth, self.nodes = maker, maker.random, list(values), depth, []

    def grow(self, steps):
        kinds = [name for name in dir(self) if name.startswith("step_")] + ["step_other_layout", "step_conv"] * 2
        for _ in range(steps):
            value = self.values[-1] if self.random.random() < 0.7 else self.pick()
            made = getattr(self, self.choose(kinds))(*value)
            if made is not None and 2 <= len(made[1]) <= 5 and np.prod(made[1]) < 2000:
                self.values.append(made)

    def choose(self, options):
        return options[self.random.integers(len(options))]

    def pick(self, shape=None):
        return self.choose([value for value in self.values if shape in (None, value[1])])

    def add(self, op, inputs, shape=None, **attributes):
        self.nodes.append(helper.make_node(op, inputs, [self.maker.name()], **attributes))
        return self.nodes[-1].output[0], shape

    def constant(self, content, dtype=np.int64):
        tensor = numpy_helper.from_array(np.array(content, dtype), self.maker.name())
        if self.random.random() < 0.3:
            return self.add("Constant", [], value=tensor)[0]
        self.maker.weights.append(tensor)
        return tensor.name

    def weight(self, *shape):
        return self.constant(self.random.normal(0, 0.5, shape), np.float32)

    def axis(self, shape):
        return int(self.random.integers(len(shape)))

    def transpose(self, x, shape, order):
        return self.add("Transpose", [x], tuple(shape[axis] for axis in order), perm=list(map(int, order)))

    def reduce(self, x, axes, keepdims):
        if self.maker.opset < 18:
            return self.add("ReduceMean", [x], axes=axes, keepdims=keepdims)[0]
        return self.add("ReduceMean", [x, self.constant(axes)], keepdims=keepdims)[0]

    def step_unary(self, x, shape):
        return self.add(self.choose(["Relu", "Tanh", "Neg", "Identity", "Dropout", "Sigmoid"]), [x], shape)

    def step_binary(self, x, shape):
        return self.add(self.choose(["Add", "Sub", "Max"]), [x, self.pick(shape)[0]], shape)

    def step_constant_operand(self, x, shape):
        sizes = [size if self.random.random() < 0.5 else 1 for size in shape[self.axis(shape) :]]
        operand = self.choose([self.weight(*sizes), self.constant(self.choose([0, 1, 0.5]), np.float32)])
        return self.add(self.choose(["Add", "Mul", "Sub"]), self.choose([[x, operand], [operand, x]]), shape)

    def step_narrow_operand(self, x, shape):
        return self.add("Sub", [x, self.reduce(x, [0], keepdims=0)], shape)

    def step_transpose(self, x, shape):
        return self.transpose(x, shape, self.random.permutation(len(shape)))

    def step_other_layout(self, x, shape):
        order = self.random.permutation(len(shape))
        self.values.append(self.transpose(x, shape, order))
        self.grow(2)
        made = self.values[-1]
        return self.transpose(*made, np.argsort(order)) if len(made[1]) == len(shape) else None

    def step_conv(self, x, shape):
        """As an NHWC export spells it."""
        if len(shape) != 4:
            return None
        x, turned = self.transpose(x, shape, (0, 3, 1, 2))
        padded, _ = self.add("Pad", [x, self.constant([0, 0, 1, 0, 0, 0, 0, 1])])
        x, _ = self.add("Conv", [padded, self.weight(shape[3], shape[3], 2, 2)])
        if self.random.random() < 0.5:
            variance = self.constant(np.full(shape[3], 2), np.float32)
            x, _ = self.add("BatchNormalization", [x, *(self.weight(shape[3]) for _ in range(3)), variance])
        return self.transpose(x, turned, (0, 2, 3, 1))

    def step_dense(self, x, shape):
        product, _ = self.add("MatMul", [x, self.weight(shape[-1], shape[-1])])
        return self.add("Add", [product, self.weight(shape[-1])], shape)

    def step_flat_dense(self, x, shape):
        rows, _ = self.add("Reshape", [x, self.constant([-1, shape[-1]])])
        weight, bias = self.weight(shape[-1], shape[-1]), self.weight(shape[-1])
        product, _ = self.add("Gemm", [rows, weight, bias], transB=self.choose([0, 1]))
        return self.add("Reshape", [product, self.add("Shape", [x])[0]], shape)

    def step_softmax(self, x, shape):
        return self.add("Softmax", [x], shape, axis=self.axis(shape))

    def step_concat(self, x, shape):
        axis = self.axis(shape)
        return self.add("Concat", [x, self.pick(shape)[0]], _with(shape, axis, 2 * shape[axis]), axis=axis - len(shape))

    def step_split(self, x, shape):
        axis, parts = self.axis(shape), [self.maker.name(), self.maker.name()]
        if shape[axis] < 2:
            return None
        self.nodes.append(helper.make_node("Split", [x, self.constant([1, shape[axis] - 1])], parts, axis=axis))
        self.values.append((parts[0], _with(shape, axis, 1)))
        return parts[1], _with(shape, axis, shape[axis] - 1)

    def step_slice(self, x, shape):
        axis, (start, end) = self.axis(shape), self.choose([(0, 1), (-1, 2**40), (0, 2), (0, 2**40)])
        bounds = [self.constant([number]) for number in (start, end, axis)]
        return self.add("Slice", [x, *bounds], _with(shape, axis, len(range(shape[axis])[start:end])))

    def step_row(self, x, shape):
        axis = self.axis(shape)
        position = self.constant(self.random.integers(-shape[axis], shape[axis]))
        return self.add("Gather", [x, position], shape[:axis] + shape[axis + 1 :], axis=axis)

    def step_pad(self, x, shape):
        pads = self.random.integers(0, 2, (2, len(shape)))
        return self.add("Pad", [x, self.constant(pads.reshape(-1))], tuple((shape + pads.sum(0)).tolist()))

    def step_reduce(self, x, shape):
        axis, keepdims = self.axis(shape), self.choose([0, 1])
        return self.reduce(x, [axis], keepdims), shape[:axis] + (1,) * keepdims + shape[axis + 1 :]

    def step_reshape(self, x, shape):
        first, _ = self.add("Gather", [self.add("Shape", [x])[0], self.constant([0])])
        target, _ = self.add("Concat", [first, self.constant([-1, shape[-1]])], axis=0)
        return self.add("Reshape", [x, target], (shape[0], int(np.prod(shape[1:-1])), shape[-1]))

    def step_unsqueeze(self, x, shape):
        axis = self.axis(shape)
        return self.add("Unsqueeze", [x, self.constant([axis])], (*shape[:axis], 1, *shape[axis:]))

    def step_gelu(self, x, shape):
        root, one, half = (self.constant(number, np.float32) for number in (2**0.5, 1, 0.5))
        gate, _ = self.add("Add", [self.add("Erf", [self.add("Div", [x, root])[0]])[0], one])
        return self.add("Mul", [self.add("Mul", [x, gate])[0], half], shape)

    def body(self, start, inputs, passed_on=(), copies=1):
        """A graph that ends in values of the shape that it starts from."""
        inner = _Scope(self.maker, [*self.values, start], self.depth + 1)
        inner.grow(3)
        last = next(name for name, shape in reversed(inner.values) if shape == start[1])
        outputs = [_declared(inner.add("Identity", [name])[0], [], TensorProto.BOOL) for name in passed_on]
        outputs += [_declared(inner.add(op, [last])[0], start[1]) for op in ("Identity", "Neg")[:copies]]
        return helper.make_graph(inner.nodes, self.maker.name(), inputs, outputs)

    def step_if(self, x, shape):
        if self.depth == MOST_DEPTH:
            return None
        condition = self.choose(["flag", "flag", self.constant(self.choose([0, 1]), bool)])
        branches = {f"{side}_branch": self.body((x, shape), []) for side in ("then", "else")}
        return self.add("If", [condition], shape, **branches)

    def step_loop(self, x, shape):
        if self.depth == MOST_DEPTH:
            return None
        count, going, carried, result, stack = (self.maker.name() for _ in range(5))
        controls = [_declared(count, [], TensorProto.INT64), _declared(going, [], TensorProto.BOOL)]
        body = self.body((carried, shape), [*controls, _declared(carried, shape)], [going], copies=2)
        self.nodes.append(helper.make_node("Loop", ["trips", "", x], [result, stack], body=body))
        self.values.append((self.reduce(stack, [0], keepdims=0), shape))
        return result, shape

    def step_scan(self, x, shape):
        if self.depth == MOST_DEPTH or len(shape) < 3:
            return None
        row = self.maker.name()
        body = self.body((row, shape[1:]), [_declared(row, shape[1:])])
        return self.add("Scan", [x], shape, body=body, num_scan_inputs=1)
