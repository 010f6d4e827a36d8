"""A CNN's ranges reach what matters, and no further."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from support.engine import Engine, graph_of, normal

from calibrant.gate.drift import measure_drift
from calibrant.quant.calibrate.statistics import Statistics
from calibrant.store.documents import get_table

SMOOTH = gaussian_filter(normal(64, 3, 24, 24), (0, 0, 4, 4))
# Half of the channels take means, and half second differences, which smooth photos hardly have.
KERNELS = np.float32([[[1, 1, 1]] * 3, [[9, -18, 9], [-18, 36, -18], [9, -18, 9]]])
STEM = normal(16, 3, 1, 1) * np.tile(KERNELS, (8, 1, 1))[:, None]


def stem(store, data=SMOOTH):
    return Engine(
        store, graph_of(data.shape[1:], "a = Conv(x, w)  h = Relu(a)  y = Conv(h, v)", w=STEM, v=(8, 16, 1, 1)), data
    )


def test_noisy_copies_keep_a_grainy_photo_from_being_clipped(store):
    grainy, sqnr = {"x": SMOOTH + 0.02 * normal(*SMOOTH.shape, seed=1)}, {}
    for share in (0, 0.04):
        engine = stem(store)
        engine.statistics = engine.calibrate(noisy_share=share)
        sqnr[share] = engine.emit().sqnr(grainy)
    assert sqnr[0.04] > max(sqnr[0] + 10, 20)


def test_the_copies_are_the_same_in_any_batches_and_shards(store):
    engine = stem(store)
    whole, apart = (
        Statistics.get(store, engine.calibrate(noisy_share=0.25, **options))
        for options in ({}, {"shards": 3, "batch_size": 1})
    )
    assert whole.noisy_keys == apart.noisy_keys and whole.rows == apart.rows == 64 + len(whole.noisy_keys) == 80


def test_the_copies_are_no_drift(store):
    engine = stem(store)
    clean = engine.calibrate(noisy_share=0)
    fit = engine.fit_to(clean, ranges="minmax")
    drift = measure_drift(store, plan=engine.plan, statistics=engine.calibrate(noisy_share=0.5), fit=fit)
    assert max(get_table(store, drift)["clipped_share"].to_pylist()) < 1e-3


@pytest.mark.parametrize("shape", [(3, 8, 8), (4, 24, 24), (1, 24, 24)])
def test_only_colour_photos_are_copied(store, shape):
    engine = Engine(store, graph_of(shape, "y = Conv(x, w)", w=(8, shape[0], 3, 3)), normal(64, *shape))
    assert Statistics.get(store, engine.statistics).rows == 64


@pytest.mark.parametrize(
    ("ending", "is_cut"),
    [
        ("r = Relu(s)  y = Conv(r, v)", True),
        ("y = Conv(s, v)", False),
        ("r = Relu(s)  c = Conv(r, v)  y = Mul(c, a)", False),
    ],
)
def test_a_branch_s_range_leaves_out_what_the_relu_after_its_add_hides(store, ending, is_cut):
    body = f"k = Conv(x, u)  h = Relu(k)  a = Conv(h, w)  s = Add(a, h)  {ending}"
    weight = normal(16, 16, 1, 1) - 4
    model = graph_of(
        (16, 6, 6),
        body,
        u=normal(16, 16, 1, 1, seed=1),
        w=weight * np.tile([1, 0.01], 8)[:, None, None, None].astype("f"),
        v=(16, 16, 1, 1),
    )
    engine = Engine(store, model, normal(64, 16, 6, 6))
    assert (engine.encoding("a").limits[0].min() > -30) == is_cut
    assert engine.emit().sqnr() > (30 if is_cut else 15)


def test_a_quiet_colour_gets_no_noise_of_a_loud_one(store):
    scales = np.float32([360, 1, 1])[:, None, None]
    model = graph_of((3, 24, 24), "y = Conv(x, w)", w=normal(16, 3, 3, 3) / scales)
    assert Engine(store, model, normal(64, 3, 24, 24) * scales).emit().sqnr() > 30
