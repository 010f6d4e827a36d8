"""Runs the source model for its outputs and for what can be learned about their layout."""

import numpy as np
import onnx_ir as ir

from calibrant.arrays import Array, Feeds
from calibrant.data.batch import Batch
from calibrant.data.dataset import Dataset
from calibrant.data.feed_source import FeedSource
from calibrant.detection.recognition import Clues
from calibrant.errors import InputError
from calibrant.evaluate.last_nodes import Tail, maker_of, unzipped
from calibrant.graph.constants import tensor_of
from calibrant.graph.edit import Editor
from calibrant.graph.parts import open_parts
from calibrant.graph.replay.session import Replay
from calibrant.graph.scopes import is_op, walk
from calibrant.records import Ref
from calibrant.runtime.ort import open_graph, session_run
from calibrant.store.graphs import get_graph
from calibrant.store.objects import Store

NO_PARTS = np.empty(0, np.uint8)
PROBE_ROWS = 3
VOCABULARY_TO_WIDTH = 4


class SourceModel:
    def __init__(self, store: Store, source: Ref, feed_source: FeedSource) -> None:
        model = get_graph(store, source)
        replay = Replay(model)
        outputs = list(model.graph.outputs)
        self.own_names = [output.name or "" for output in outputs]
        if feed_source.outputs:
            outputs = [ir.Value(name=name) for name in feed_source.outputs]
        self.output_names = [output.name or "" for output in outputs]
        self.makers = [maker_of(unzipped(output)) for output in outputs]
        self.clues = Clues.of(model)
        self.vocabulary = _vocabulary(model)
        self._tails = [tail if len(tail.parts) > 1 else None for tail in map(Tail, outputs)]
        self.parts = [tuple(part.name or "" for part in tail.parts) if tail else () for tail in self._tails]
        self._measured = list(dict.fromkeys(value for tail in self._tails if tail for value in tail.values))
        _output_shapes(model, self._measured)
        self._session = replay.session(open_parts(model, lambda part: session_run(open_graph(store, part))))
        self._run = feed_source.drive(self._session)

    def run(self, batch: Batch) -> list[tuple[Array, Array]]:
        """Each output, with the part numbers of its elements."""
        results = self._run_rows(batch.feeds, batch)
        shapes = dict(zip(self._measured, results[len(self._tails) :], strict=True))
        return [
            (output, tail.number_elements(shapes) if tail else NO_PARTS)
            for output, tail in zip(results, self._tails, strict=False)
        ]

    def probe(self, dataset: Dataset) -> tuple[list[int | None], int]:
        """Each output's row axis, and the bytes of output for one row."""
        batch = dataset.typical_batch(1)
        outputs = self._run_rows(batch.feeds, batch)[: len(self._tails)]
        dataset.source.check(self._session, batch.feeds)
        width = batch.fed_rows
        row_bytes = max(1, sum(output.nbytes for output in outputs) // width)
        if not dataset.batched:
            return [0 if output.shape[:1] == (1,) else None for output in outputs], row_bytes
        wider = outputs
        if (several := dataset.typical_batch(PROBE_ROWS)).fed_rows != width:
            # The same row again, so that no other axis changes. Inputs that all rows share stay as they are.
            shapes = {name: feed.shape[:1] for name, feed in several.feeds.items()}
            feeds = {name: np.resize(feed, shapes[name] + feed.shape[1:]) for name, feed in batch.feeds.items()}
            wider = self._run_rows(feeds, batch)
            width = PROBE_ROWS
        return [_row_axis(one, many, width) for one, many in zip(outputs, wider, strict=False)], row_bytes

    def _run_rows(self, feeds: Feeds, batch: Batch) -> list[Array]:
        try:
            return self._run(feeds)
        except Exception as error:
            # ONNX Runtime's errors have no public name, and no base class of their own.
            if not type(error).__module__.startswith("onnxruntime"):
                raise
            shapes = ", ".join(f"{name} {list(feed.shape)}" for name, feed in feeds.items())
            raise InputError(
                f"The FP32 model fails on rows {batch.rows.tolist()} ({shapes}): {str(error).strip()} "
                "Check that the data is prepared as the model expects. "
                "If it takes only one row at a time, set reading.batched=false."
            ) from error


def _row_axis(one: Array, many: Array, width: int) -> int | None:
    """The axis that grew with the batch. In a model whose batch is fixed, the first that is as long."""
    for axis, (before, after) in enumerate(zip(one.shape, many.shape, strict=False)):
        if after == width and (one is many or before == 1):
            return axis
    return None


def _vocabulary(model: ir.Model) -> int:
    """The rows of the longest embedding table, or 0. A short one, as of positions, may equal a hidden size."""
    tables = (tensor_of(node.inputs[0]) for node in walk(model.graph) if is_op(node, "Gather"))
    shapes = [table.shape.numpy() for table in tables if table is not None and table.dtype.is_floating_point()]
    widest = max((shape[1] for shape in shapes if len(shape) == 2), default=0)
    return max((shape[0] for shape in shapes if len(shape) == 2 and shape[0] > VOCABULARY_TO_WIDTH * widest), default=0)


def _output_shapes(model: ir.Model, values: list[ir.Value]) -> None:
    write = Editor(model).at_end(model.graph, "shape")
    for value in values:
        model.graph.outputs.append(write("Shape", value))
        model.graph.outputs[-1].dtype = ir.DataType.INT64
