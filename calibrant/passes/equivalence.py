"""The check that the float passes, as a whole, kept the model's outputs."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calibrant.arrays import Array
from calibrant.data.dataset import Dataset
from calibrant.data.feed_source import FeedSource
from calibrant.detection.recognition import Clues
from calibrant.detection.same_lists import in_one_order
from calibrant.errors import CalibrantError
from calibrant.graph.node_runner import open_plainly
from calibrant.graph.parts import open_stored
from calibrant.graph.replay.session import Replay, with_durations
from calibrant.records import Ref
from calibrant.store.graphs import get_graph
from calibrant.store.objects import Store

ROWS = 2
# Reordered FP32 arithmetic stays above 80 dB. The FP16 source of a widened model has rounding noise of its own.
MOST_NOISE = 1e-5
MOST_NOISE_OF_FP16 = 1e-3
MOST_DISAGREEMENT = 0.01
ZEROING_PADDING = ("skip-padded-outputs", "skip-unpooled-padding")


def check_passes(store: Store, *, source: Ref, passes: list[tuple[str, Ref]], rows: Ref) -> Ref:
    """Gives the last pass's graph once it is known to compute what the source does."""
    dataset = Dataset(store, rows)
    batch = dataset.padded_batch(ROWS)
    guilty = guilty_pass(store, source, passes, batch.feeds, batch.mask, dataset.source)
    if guilty:
        raise CalibrantError(
            f"The pass {guilty!r} changed the model's outputs; its graph is {dict(passes)[guilty]}. "
            f"To go on without it, give --set passes.skip={guilty}."
        )
    return passes[-1][1]


def guilty_pass(
    store: Store,
    source: Ref,
    steps: Sequence[tuple[str, Ref]],
    feeds: dict[str, Array],
    mask: NDArray[np.bool_] | None = None,
    feed_source: FeedSource | None = None,
) -> str | None:
    """None if the last graph computes what the source does. Otherwise the first pass whose graph does not."""
    graphs = [source, *(graph for _, graph in steps)]
    if graphs[-1] == source:
        return None
    active = {name for (name, graph), before in zip(steps, graphs, strict=False) if graph != before}
    most_noise = MOST_NOISE_OF_FP16 if "widen-fp16" in active else MOST_NOISE

    fed = feed_source or FeedSource()
    probes = fed.probes(feeds)
    clues = Clues.of(model := get_graph(store, source))
    follow = with_durations if Replay(model).has_durations else fed.follow

    def outputs(graph: Ref, runs: int = 1) -> list[Any]:
        session = fed.drive(open_stored(store, store.path(graph), lambda path: partial(open_plainly(path).run, None)))
        answers = [[session(each) for each in probes] for _ in range(runs)][-1]
        # Later graphs take the way that the first took.
        if graph == source:
            probes[:] = map(follow, probes, answers, strict=True)
        results = [output for answer in answers for output in answer]
        if mask is None or active.isdisjoint(ZEROING_PADDING):
            return list(results)
        return [each[mask] if getattr(each, "shape", ())[:2] == mask.shape else each for each in results]

    expected = outputs(source)

    def differs(step: tuple[str, Ref]) -> bool:
        try:
            if agree(expected, actual := outputs(step[1]), most_noise):
                return False
            lists = in_one_order(clues, feeds, expected, actual) if len(probes) == 1 else None
        except Exception:  # ONNX Runtime's errors share no base class.
            return True
        return not (lists and agree(*lists, most_noise))

    # A model with one of the runtime's own random operators differs from itself, and no pass is to blame.
    if not differs(steps[-1]) or not agree(expected, outputs(source, runs=2), most_noise):
        return None
    return steps[bisect_left(steps, True, hi=len(steps) - 1, key=differs)][0]


def agree(expected: Any, actual: Any, most_noise: float = MOST_NOISE) -> bool:
    """Whether two results of a session are equal but for rounding."""
    if isinstance(expected, dict):
        return agree(np.array(list(expected.values())), np.array(list(actual.values())), most_noise)
    if isinstance(expected, list):
        pairs = zip(expected, actual, strict=False)
        return len(expected) == len(actual) and all(agree(*pair, most_noise) for pair in pairs)
    expected, actual = np.asarray(expected), np.asarray(actual)
    if expected.shape != actual.shape or expected.dtype != actual.dtype:
        return False
    if expected.dtype.kind != "f":
        return bool(np.count_nonzero(expected != actual) <= MOST_DISAGREEMENT * expected.size)
    finite = np.isfinite(expected)
    if not np.array_equal(expected[~finite], actual[~finite], equal_nan=True):
        return False
    if not finite.all():
        expected, actual = expected[finite], actual[finite]
    return bool(_energy(expected - actual) <= most_noise * _energy(expected) + 1e-12 * expected.size)


def _energy(array: Array) -> float:
    """Summed in FP64 without a copy in FP64: a decoder's logits are large."""
    return float(np.einsum("i,i", array.ravel(), array.ravel(), dtype=np.float64))
