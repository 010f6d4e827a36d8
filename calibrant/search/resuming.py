"""Runs a model again and again on the same few batches, each time only from where it differs."""

import hashlib
from collections.abc import Callable, Iterable
from threading import Lock

import onnx_ir as ir

from calibrant.arrays import Array, Feeds
from calibrant.graph.segments import segments
from calibrant.runtime.protocol import Session

SEGMENTS = 8


class Resuming:
    """`idle` has the usual value of each input that is no part of a batch."""

    def __init__(self, model: ir.Model, idle: Feeds, open_one: Callable[[ir.Model], Session]) -> None:
        self._idle, self._outputs = idle, _names(model.graph.outputs)
        self._segments = [
            (open_one(each), _names(each.graph.inputs), _names(each.graph.outputs))
            for each in segments(model, SEGMENTS)
        ]
        self._unchanged: dict[bytes, Feeds] = {}
        self._lock = Lock()

    def __call__(self, feeds: Feeds, changes: Feeds) -> list[Array]:
        key = hashlib.sha256(b"".join(repr(feed.shape).encode() + feed.tobytes() for feed in feeds.values())).digest()
        with self._lock:
            if key not in self._unchanged:
                self._unchanged[key] = self._run(feeds, 0)
        differing = (at for at, (_, inputs, _) in enumerate(self._segments) if not changes.keys().isdisjoint(inputs))
        values = self._run(self._unchanged[key] | changes, next(differing, len(self._segments)))
        return [values[name] for name in self._outputs]

    def _run(self, feeds: Feeds, first: int) -> Feeds:
        values = self._idle | feeds
        for run, inputs, outputs in self._segments[first:]:
            values |= zip(outputs, run({name: values[name] for name in inputs}), strict=True)
        return values


def _names(values: Iterable[ir.Value]) -> list[str]:
    return [value.name or "" for value in values]
