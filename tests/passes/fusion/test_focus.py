import pytest
from support.graphs import model_of, operators, rewritten

CORNERS = [(0, 0), (1, 0), (0, 1), (1, 1)]


def focus(corners=CORNERS, conv="pads=[1,1,1,1]", end=2**63 - 1, apart=True):
    cuts = (
        f"r{i} = Slice(x, at{row}, end, rows, two)  p{i} = Slice(r{i}, at{column}, end, columns, two)"
        if apart
        else f"p{i} = Slice(x, at{row}{column}, ends, both, twos)"
        for i, (row, column) in enumerate(corners)
    )
    body = f"{'  '.join(cuts)}  c = Concat<axis=1>(p0, p1, p2, p3)  y = Conv<{conv}>(c, w, b)"
    starts = {"at0": [0], "at1": [1]} | {f"at{row}{column}": [row, column] for row, column in CORNERS}
    bounds = {"end": [end], "ends": [end] * 2, "rows": [2], "columns": [-1], "both": [2, 3], "two": [2], "twos": [2, 2]}
    text = f"g (float[n, 3, 8, 12] x) => (float[n, 4, ?, ?] y) {{ {body} }}"
    return model_of(text, w=(4, 12, 3, 3), b=(4,), **starts, **bounds)


@pytest.mark.parametrize(
    "settings", [{}, {"apart": False}, {"corners": CORNERS[::-1], "conv": "strides=[2,1], pads=[1,0,0,2]"}, {"end": 12}]
)
def test_the_slices_become_part_of_the_conv(store, settings):
    assert operators(rewritten(store, focus(**settings), "fold-focus")) == {"Conv": 1}


@pytest.mark.parametrize(
    "settings",
    [{"corners": [*CORNERS[:3], (1, 0)]}, {"end": 6}, {"conv": "dilations=[1,2]"}, {"conv": 'auto_pad="SAME_UPPER"'}],
)
def test_other_slices_and_convs_stay(store, settings):
    assert operators(rewritten(store, focus(**settings), "fold-focus"))["Concat"] == 1
