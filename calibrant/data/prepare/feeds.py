"""Samples as the feeds that are stored: checked and completed. A mask that is made here has 1 at real tokens."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from calibrant.arrays import Array
from calibrant.data.formats.numbers import as_numbers
from calibrant.data.formats.table import CellError, quoted
from calibrant.data.prepare.images import Picture
from calibrant.data.prepare.input_roles import InputRoles, describe
from calibrant.data.prepare.tensors import as_feed, as_type
from calibrant.data.prepare.text import TokenPadding
from calibrant.data.stored import PixelScale, StoredArray
from calibrant.graph.signature import DeclaredShape, fits


class Sample(NamedTuple):
    values: dict[str, Any]
    """By the model's input. Those that can be derived may be missing."""
    label: Array | None
    """Numbers as float64, or the bytes of a ragged label."""
    pictures: Mapping[str, Picture] = {}
    """The images that some of the values were made of."""


class InputCellError(CellError):
    def __init__(self, name: str, problem: str) -> None:
        super().__init__(problem)
        self.name = name


class RowMaker:
    """The first sample settles what the model's signature leaves open. The others must agree with it."""

    def __init__(self, roles: InputRoles, first: Sample, padding: TokenPadding) -> None:
        self._roles, self._padding = roles, padding
        self._shapes = {name: port.shape for name, port in roles.inputs.items()}
        self.batched = roles.batched and not any(self._is_whole_batch(*item) for item in first.values.items())
        # A cache that the user filled makes the mask longer than the tokens.
        has_past = any(name in first.values for name in roles.caches)
        self._mask = None if has_past else roles.mask
        parallel = (roles.token_ids, self._mask, roles.token_types, roles.positions)
        self._along_tokens = [name for name in parallel if name and not has_past]
        for name, shape in self._shapes.items():
            self._shapes[name] = self._loosened(name, shape)
        feeds = self._feeds(first)
        if self._mask:
            self._along_tokens += [name for name in feeds if self._follows_mask(name, feeds, self._mask)]
        length = feeds[self._along_tokens[0]].shape[1] if self._along_tokens else 0
        self._label_type, label_shape = ("", ()) if first.label is None else (first.label.dtype.name, first.label.shape)
        self._token_labels = self._label_type == "float64" and label_shape == (length,) and length > 1
        self._label_rank = None if first.label is None else first.label.ndim
        self._ranks = {name: feed.ndim for name, feed in feeds.items()}
        self._scales = _scales_of(first)

    def pixels(self, sample: Sample) -> dict[int, Array]:
        """What is stored in place of some inputs, by their positions."""
        if _scales_of(sample) != self._scales:
            raise CellError("some of the rows are images, and others are tensors")
        return {at: sample.pictures[name].pixels for at, name in enumerate(self._roles.inputs) if name in self._scales}

    def make(self, sample: Sample) -> list[Array]:
        """The model's inputs in order, then the label if there is one."""
        feeds = self._feeds(sample)
        for name, feed in feeds.items():
            if feed.ndim != self._ranks[name] or (self.batched and len(feed) != 1):
                raise self._error(name, f"its shape {list(feed.shape)} is of another kind than the first row's")
        label = sample.label
        if (None if label is None else label.ndim) != self._label_rank:
            raise CellError(
                "it has a label, and the first row has none"
                if self._label_rank is None
                else "its label is missing, or of another kind than the first row's"
            )
        label = None if label is None else label[None]
        if self._along_tokens:
            self._check_lengths(feeds, label)
        return [feeds[name] for name in self._roles.inputs] + ([] if label is None else [label])

    def fields(self) -> tuple[tuple[StoredArray, ...], StoredArray | None]:
        """Those of the inputs and the label."""
        inputs = tuple(
            StoredArray(
                name=name,
                dtype=port.dtype,
                rank=self._ranks[name],
                shared=name == self._roles.cache_switch,
                pixels=self._scales.get(name),
            )
            for name, port in self._roles.inputs.items()
        )
        if self._label_rank is None:
            return inputs, None
        return inputs, StoredArray(name="label", dtype=self._label_type, rank=self._label_rank + 1)

    def _is_whole_batch(self, name: str, value: Any) -> bool:
        declared = self._roles.inputs[name].shape
        shape = self._numbers(name, value).shape
        return declared is not None and fits(shape, declared) and shape[0] != 1

    def _loosened(self, name: str, shape: DeclaredShape | None) -> DeclaredShape | None:
        """The shape that one row must fit: batches are filled, and tokens padded, later."""
        if shape and self.batched and name != self._roles.cache_switch:
            shape = (1, *shape[1:])
        if shape and name in self._along_tokens and self._mask:
            shape = (shape[0], None)
        return shape

    def _follows_mask(self, name: str, feeds: dict[str, Array], mask: str) -> bool:
        if name in self._along_tokens or feeds[name].shape[:2] != feeds[mask].shape:
            return False
        declared, masks = self._roles.inputs[name].shape, self._roles.inputs[mask].shape
        return declared is not None and masks is not None and declared[1] == masks[1]

    def _numbers(self, name: str, value: Any) -> Array:
        try:
            return as_numbers(value)
        except CellError as error:
            raise self._error(name, str(error)) from None

    def _feeds(self, sample: Sample) -> dict[str, Array]:
        feeds = {}
        for name, value in sample.values.items():
            try:
                feeds[name] = as_feed(as_type(as_numbers(value), self._roles.inputs[name]), self._shapes[name])
            except CellError as error:
                raise self._error(name, str(error)) from None
        for name in self._along_tokens:
            if name in feeds and feeds[name].ndim != len(self._shapes[name] or (1, None)):
                raise self._error(name, f"its shape is {list(feeds[name].shape[1:])}")
        if len(feeds) < len(self._shapes):
            self._derive(feeds)
        return feeds

    def _derive(self, feeds: dict[str, Array]) -> None:
        roles = self._roles
        assert roles.token_ids
        ids = feeds[roles.token_ids]

        def supply(name: str | None, array: Array) -> None:
            if name and name not in feeds:
                feeds[name] = array.astype(roles.inputs[name].dtype)

        real = np.ones(ids.shape, bool)
        if roles.mask in feeds and feeds[roles.mask].shape == ids.shape:
            real = feeds[roles.mask] != 0
        elif self._padding.pad_id is not None:
            real = _unpadded(ids, self._padding)
        supply(roles.mask, real)
        supply(roles.token_types, np.zeros(ids.shape))
        supply(roles.positions, np.maximum(real.cumsum(axis=1) - 1, 0))
        supply(roles.cache_switch, np.zeros(1))
        for name, shape in roles.caches.items():
            supply(name, np.zeros(shape))

    def _check_lengths(self, feeds: dict[str, Array], label: Array | None) -> None:
        leader = self._along_tokens[0]
        length = feeds[leader].shape[1]
        for name in self._along_tokens:
            if feeds[name].shape[1] != length:
                raise self._error(name, f"it has {feeds[name].shape[1]} values, but {quoted(leader)} has {length}")
        if self._token_labels and label is not None and label.shape[1] != length:
            raise CellError(f"it has {label.shape[1]} labels for {length} tokens")
        if not length:
            raise self._error(leader, "it has no tokens")

    def _error(self, name: str, problem: str) -> InputCellError:
        return InputCellError(name, f"{problem}. The model takes {describe(self._roles.inputs[name])}")


def _scales_of(sample: Sample) -> dict[str, PixelScale]:
    return {name: picture.scale for name, picture in sample.pictures.items() if picture.scale}


def _unpadded(ids: Array, padding: TokenPadding) -> Array:
    """Only a run of pad tokens at either end is padding. Its inner one is real, if it also starts or ends a text."""
    tokens, places = ids != padding.pad_id, np.arange(ids.shape[1])
    first, last = tokens.argmax(1)[:, None], ids.shape[1] - 1 - tokens[:, ::-1].argmax(1)[:, None]
    is_text = tokens.any(1, keepdims=True) | (padding.starts or padding.ends)
    real: Array = is_text & (places >= first - padding.starts) & (places <= last + padding.ends)
    return real
