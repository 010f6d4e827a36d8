"""What a model's copy is fed and gives, beyond its own inputs and outputs."""

import zlib
from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir

from calibrant.arrays import Array, Feeds
from calibrant.graph.edit import Editor
from calibrant.graph.functions import inline_calls
from calibrant.graph.opsets import LOWEST_OPSET, raise_opset_to
from calibrant.graph.origins import METADATA_PREFIX
from calibrant.graph.protos import graph_protos
from calibrant.graph.replay.durations import ROUNDING, duration_node, take_durations
from calibrant.graph.replay.noise import DRAWING, TABLE_LENGTH, fix_noise, random_nodes
from calibrant.runtime.protocol import Session

SEED, GIVEN_DURATIONS, DURATIONS = (f"{METADATA_PREFIX}{name}" for name in ("seed", "given_durations", "durations"))
CACHE = "past"


def may_need_replay(model: onnx.ModelProto) -> bool:
    """Whether the model is worth loading for a closer look."""
    outer = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    nodes = (*outer, *(node for body in graph_protos(outer) for node in body.node))
    return not {*DRAWING, *ROUNDING}.isdisjoint(node.op_type for node in nodes)


def with_durations(feeds: Feeds, outputs: Sequence[Array]) -> Feeds:
    """The feeds with which a model takes the durations of the one that gave these outputs."""
    return feeds | {GIVEN_DURATIONS: outputs[-1].ravel()}


def replays_alike(first: ir.Model, second: ir.Model) -> bool:
    """Whether the two can be given the same noise and durations. They are used up."""
    one, other = Replay(first), Replay(second)
    return (one.draws, one.has_durations) == (other.draws, other.has_durations)


class Replay:
    """Edits a model in place, if it draws random numbers or predicts durations. Those become its last output."""

    def __init__(self, model: ir.Model) -> None:
        inline_calls(model)
        graph = model.graph
        self.draws, self.has_durations = bool(random_nodes(model)), duration_node(model) is not None
        self._inputs = [value.name or "" for value in graph.inputs]
        if not self.is_needed:
            return
        raise_opset_to(model, LOWEST_OPSET)
        editor = Editor(model)
        editor.prune(*graph)
        if (node := duration_node(model)) is not None:
            graph.inputs.append(ir.val(GIVEN_DURATIONS, ir.DataType.FLOAT, [None]))
            graph.outputs.append(take_durations(editor, node, graph.inputs[-1]))
            graph.outputs[-1].name, graph.outputs[-1].dtype = DURATIONS, ir.DataType.FLOAT
        self.has_durations = node is not None
        if self.draws:
            graph.inputs.append(ir.val(SEED, ir.DataType.INT64, []))
            fix_noise(editor, random_nodes(model), graph.inputs[-1])

    @property
    def is_needed(self) -> bool:
        return self.draws or self.has_durations

    def session(self, run: Session, seed: int | None = None) -> Session:
        """One that takes the model's own feeds. Each batch has its own noise, so calibration sees many draws."""

        def replayed(feeds: Feeds) -> list[Array]:
            added: Feeds = {GIVEN_DURATIONS: np.empty(0, np.float32)} if self.has_durations else {}
            if self.draws:
                added[SEED] = np.array(self._checksum(feeds) if seed is None else seed, np.int64)
            return run(added | feeds)

        return replayed if self.is_needed else run

    def _checksum(self, feeds: Feeds) -> int:
        """Of the feeds that both models get. A decoder's floats are its own earlier outputs."""
        kinds = "iub" if any(CACHE in name for name in self._inputs) else "iubf"
        given = (feeds[name] for name in sorted(self._inputs) if name in feeds)
        return zlib.crc32(b"".join(feed.tobytes() for feed in given if feed.dtype.kind in kinds)) % TABLE_LENGTH
