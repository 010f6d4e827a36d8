"""A probed graph gives what the model computes inside, and Conv patches are what the Conv multiplies."""

import numpy as np
import pytest
from support.engine import graph_of, normal
from support.graphs import after_passes, load, model_of, outputs_of

from calibrant.quant.calibrate.probe import Probe
from calibrant.quant.calibrate.sampling import patches
from calibrant.quant.plan.layers import find_layers
from calibrant.quant.spec.matrices import to_matrices
from calibrant.store.graphs import get_graph


def probed(store, model, feeds, *names):
    return Probe(store, after_passes(store, load(store, model)), values=names, shapes=[]).run(feeds)[0]


@pytest.mark.parametrize("trips", [0, 1, 4])
def test_a_value_in_a_branch_in_a_loop_is_seen_each_time_that_it_is_computed(store, trips):
    text = """g (float[2] x, int64 trips) => (float[?] y, float[?, 1] sums) {
        y, sums = Loop<body = turn (int64 step, bool going, float[?] state)
                => (bool still, float[?] next, float[1] sum) {
            still = Identity(going)   sum = ReduceSum(state)   rest = Mod(step, two)   odd = Cast<to=9>(rest)
            next = If<then_branch = a () => (float[?] grown) { grown = Concat<axis=0>(state, x) },
                      else_branch = b () => (float[?] turned) { turned = Neg(state) }>(odd)
        }>(trips, "", x)
    }"""
    model, feeds = model_of(text, two=2), {"x": np.float32([1, 2]), "trips": np.array(trips)}
    seen = probed(store, model, feeds, "grown", "turned", "y", "sums")
    assert [each.tolist() for each in seen["grown"]] == [[-1, -2, 1, 2], [1, 2, -1, -2, 1, 2]][: trips // 2]
    assert [each.tolist() for each in seen["turned"]] == [[-1, -2], [1, 2, -1, -2]][: (trips + 1) // 2]
    for name, expected in zip(("y", "sums"), outputs_of(model, feeds), strict=True):
        np.testing.assert_array_equal(seen[name], [expected])


@pytest.mark.parametrize(
    "settings",
    [
        "",
        ", scan_input_axes=[1], scan_output_directions=[1]",
        ", scan_input_directions=[1], scan_output_axes=[1]",
        ", scan_input_axes=[-1], scan_output_axes=[-1], scan_output_directions=[1]",
    ],
)
def test_a_probed_scan_computes_what_it_did(store, settings):
    text = f"""g (float[3, 3] x) => (float[3] last, float[3, 3] y) {{
        last, y = Scan<num_scan_inputs=1{settings},
                body = cell (float[3] state, float[3] row) => (float[3] next, float[3] shown) {{
            twice = Add(state, state)   next = Add(twice, row)   shown = Neg(next)
        }}>(start, x)
    }}"""
    model, feeds = model_of(text, start=(3,)), {"x": normal(3, 3)}
    seen = probed(store, model, feeds, "last", "y", "row", "next")
    np.testing.assert_array_equal(seen["next"][-1], seen["last"][0])
    assert len(seen["row"]) == 3
    for name, expected in zip(("last", "y"), outputs_of(model, feeds), strict=True):
        np.testing.assert_array_equal(seen[name], [expected])


@pytest.mark.parametrize(
    "attributes",
    [
        "<pads=[2,0,1,1], dilations=[2,1]>",
        '<auto_pad="SAME_UPPER", strides=[2,3]>',
        '<auto_pad="SAME_LOWER", strides=[1,2]>',
        '<auto_pad="VALID", strides=[2,2]>',
    ],
)
def test_patches_times_the_weight_are_the_conv_s_result(store, attributes):
    weight, image = normal(4, 3, 2, 3), normal(3, 7, 8, seed=1)
    model = graph_of(image.shape, f"y = Conv{attributes}(x, w)", w=weight)
    [layer] = find_layers(get_graph(store, after_passes(store, load(store, model))).graph)
    expected = outputs_of(model, {"x": image[None]})[0].reshape(4, -1).T
    for quota in (5, 1000):
        positions, values = patches(image, layer.window, np.uint64(7), quota, 0)
        assert len(set(positions)) == min(quota, len(expected))
        np.testing.assert_allclose(values @ to_matrices(layer, weight)[0], expected[positions], atol=1e-5)
