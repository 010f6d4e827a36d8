"""No two products that an x86 kernel without VNNI adds in 16 bits can overflow."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.engine import Engine, graph_of, normal

from calibrant.quant.fit.rounding import choose_scales, prepare_gptq, round_gptq, round_nearest
from calibrant.quant.spec.matrices import from_matrices, row_blocks, to_matrices
from calibrant.quant.spec.plan import Layer


def worst_sum(integers):
    """Of neighbouring products along the last axis, for the worst uint8 inputs."""
    padded = np.pad(np.int64(integers), [(0, 0)] * (integers.ndim - 1) + [(0, integers.shape[-1] % 2)])
    pairs = padded.reshape(*integers.shape[:-1], -1, 2)
    return 255 * max(np.maximum(pairs, 0).sum(-1).max(), -np.minimum(pairs, 0).sum(-1).min())


def in_kernel_order(filters):
    """[output, kernel position x channel]"""
    return np.moveaxis(filters, 1, -1).reshape(len(filters), -1)


def crowded(*shape):
    """Weights of like size, so that many neighbours are both near the largest."""
    return np.sign(normal(*shape)) * (1 + normal(*shape, seed=1) / 10)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    groups=st.integers(1, 3),
    channels=st.sampled_from([1, 2, 3, 7, 32, 33, 64, 66, 96]),
    kernel=st.sampled_from([(1,), (2,), (3,), (3, 3)]),
    largest_block=st.sampled_from([16, 64, 10_000]),
    tightness=st.floats(0.3, 1),
)
def test_rounding_keeps_the_pair_bound(groups, channels, kernel, largest_block, tightness):
    shape = (groups * 3, channels, *kernel)
    layer = Layer.model_construct(kind="conv", shape=shape, axis=0, groups=groups)
    matrices = to_matrices(layer, crowded(*shape))
    rows = matrices.shape[1]
    samples = normal(groups, 64, 2) @ normal(2, rows) + normal(groups, 64, rows) / 10
    ones = np.ones((groups, rows), np.float32)
    feedback = prepare_gptq(samples, ones / 100, row_blocks(layer, largest_block))
    ideal = matrices / choose_scales(matrices, "pairs", ones) / np.float32(tightness)
    for rounded in (round_nearest(ideal, "pairs"), round_gptq(ideal, "pairs", feedback, ones)):
        assert 2**14 < worst_sum(in_kernel_order(from_matrices(layer, rounded))) < 2**15
        # Where nearly all is clipped, feedback turns a pair of weights far from its own direction.
        assert np.vdot(rounded, ideal) > 0.6 * np.linalg.norm(rounded) * np.linalg.norm(ideal)


@pytest.mark.parametrize("target", ["ort-cpu", "tensorrt"])
@pytest.mark.parametrize(
    ("body", "row", "shape", "order"),
    [
        ("y = MatMul(x, w)", (65,), (65, 9), np.transpose),
        ("y = Gemm<transB=1>(x, w)", (33,), (9, 33), np.asarray),
        ("y = Conv(x, w)", (3, 5, 5), (8, 3, 3, 3), in_kernel_order),
        ("y = Conv<group=2>(x, w)", (10, 5, 5), (8, 5, 3, 3), in_kernel_order),
        ("y = Conv<group=4>(x, w)", (4, 5, 5), (8, 1, 3, 3), in_kernel_order),
        ("y = Conv(x, w)", (16, 3, 3), (8, 16, 1, 1), in_kernel_order),
    ],
    ids=["MatMul", "transposed", "stem", "groups of odd size", "depth multiplier", "pointwise"],
)
def test_the_weights_in_the_file_cannot_saturate(store, body, row, shape, order, target):
    engine = Engine(store, graph_of(row, body, w=crowded(*shape)), normal(32, *row), target=target)
    for precision in ("static", "dynamic")[: 1 + (len(row) == 1 and target == "ort-cpu")]:
        tensors = (each.const_value for each in engine.emit(precision).model.graph.initializers.values())
        [integers] = (each.numpy() for each in tensors if each.shape.numpy() == shape)
        assert integers.dtype == np.int8
        assert 2**14 < worst_sum(order(integers)) < 2**15
