"""Finds the rows' padding, and removes it where the source model shows that this changes nothing."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import groupby, islice
from pathlib import Path
from typing import Literal

import numpy as np

from calibrant.arrays import Array, Feeds
from calibrant.data.batch import IGNORED_LABEL
from calibrant.data.dataset import Dataset
from calibrant.data.formats.table import SAMPLED_ROWS, TableRow, quoted
from calibrant.data.mask_probe import NO_LEAK, MaskProbe
from calibrant.data.masking import Masking
from calibrant.data.prepare.input_roles import InputRoles, describe
from calibrant.data.stored import StoredRows, get_index, put_index
from calibrant.data.write import RowWriter
from calibrant.errors import InputError
from calibrant.graph.signature import Signature
from calibrant.records import Ref
from calibrant.store.objects import Store

# No input has an empty name.
LABEL = ""
ADDED_TO_HIDE = -1e4
PROBED_ROWS = 2


def settle_padding(
    store: Store, *, source: Ref | None, signature: Signature, rows: Ref, outputs: Literal["read", "unread"] | None
) -> Ref:
    """`outputs` says whether those at padded positions are read. Without a `source`, 1 keeps and padding is idle."""
    given = _GivenRows(store, rows, InputRoles(signature))
    # The loop that generates writes a mask of its own, and tries it.
    generates = (signature.parts or given.roles.caches) and given.roles.mask in given.stored.derived
    probe = MaskProbe(store, source, given.stored, given.samples) if source and not generates else None
    for name in given.possible_masks() if probe else filter(None, [given.roles.mask]):
        if (masking := _masking(given, name, probe)) and (survey := _survey(given, masking)):
            return _settle(given, masking, survey, probe, outputs)
    return rows


class _GivenRows:
    def __init__(self, store: Store, ref: Ref, roles: InputRoles) -> None:
        self.store, self.roles, self.dataset = store, roles, Dataset(store, ref)
        self.stored = stored = StoredRows.get(store, ref)
        self.index = get_index(store, stored)
        self._names = [each.name for each in stored.inputs] + [LABEL] * bool(stored.label)
        sizes = np.split(self.index["dims"], np.cumsum([each.rank for each in stored.fields]), 1)
        self.sizes = dict(zip(self._names, sizes, strict=False))
        self.samples = list(islice(self, SAMPLED_ROWS)) if self.possible_masks() else []

    def __iter__(self) -> Iterator[Feeds]:
        return (dict(zip(self._names, arrays, strict=True)) for arrays in self.dataset.stored_rows())

    def possible_masks(self) -> list[str]:
        """The input that is named as one comes first. A name proves nothing, so any of that shape is tried."""
        roles = self.roles
        names = dict.fromkeys(filter(None, [roles.mask, *roles.inputs]))
        others = (roles.token_ids, roles.token_types, roles.positions)
        return [name for name in names if name not in others and self.followers(name)]

    def followers(self, mask: str) -> dict[str, int]:
        """None if the mask is longer than the tokens, as it is beside a cache that the user filled."""
        roles, grid = self.roles, self.sizes[mask]
        if grid.shape[1] != 2 or (grid[:, 0] != 1).any():
            return {}
        alike = [name for name, sizes in self.sizes.items() if name != mask and np.array_equal(sizes[:, :2], grid)]
        parallel, axis = (roles.token_ids, roles.token_types, roles.positions), (roles.inputs[mask].shape or ())[1:]
        found = {
            name: (self.stored.pad_id or 0) if name == roles.token_ids else 0
            for name in alike
            if name in parallel or (name != LABEL and (roles.inputs[name].shape or ())[1:2] == axis)
        }
        if found and LABEL in alike and not self.stored.ragged_labels and grid.max() > 1:
            found[LABEL] = IGNORED_LABEL
        return found

    def refused(self, at: int, name: str, problem: str) -> InputError:
        place = self.dataset.place(self.index["key"][at])
        return InputError(
            f"{place}, input {quoted(name)}: {problem}. The model takes {describe(self.roles.inputs[name])}."
        )

    def marked(self, row: Feeds, masking: Masking) -> Feeds:
        """A mask that was made in reading has 1 at real tokens, whatever the model takes."""
        real = row[masking.name][0] == 1 if masking.name in self.stored.derived else masking.real(row)
        return masking.marked(row, real)

    def rewritten(self, change: Callable[[Feeds], Feeds]) -> dict[str, Ref]:
        """The rows keep their order, and so their places in the index."""
        index: list[Array] = []

        def write(path: Path) -> None:
            with path.open("wb") as file:
                writer = RowWriter(file, len(self.stored.inputs))
                stored = zip(self.index, self, self.dataset.stored_rows(as_pixels=True), strict=True)
                for _, pair in groupby(stored, key=lambda item: item[0]["pair"]):
                    entries, rows, plain = zip(*pair, strict=True)
                    pixels = {at: plain[0][at] for at, each in enumerate(self.stored.inputs) if each.pixels}
                    record = TableRow(str(entries[0]["source"]), int(entries[0]["row"]), {})
                    writer.add(record, [list(change(row).values()) for row in rows], pixels=pixels)
                index.append(writer.index())
            if self.stored.has_queries:
                index[0]["group"] = self.index["group"]

        return {"content": self.store.put_file(write, ".bin"), "index": put_index(self.store, index[0])}


def _masking(given: _GivenRows, name: str, probe: MaskProbe | None) -> Masking | None:
    roles, derived = given.roles, given.stored.derived
    followers, is_named = given.followers(name), name == roles.mask
    values = {1.0} if name in derived else _two_values(given, name)
    if not (followers and values):
        return None
    if len(values) == 2:
        marked = min(values - {0})
        # Minus infinity cannot be stored as JSON, and the lowest float hides as well.
        lowest = (
            float(np.finfo(roles.inputs[name].dtype).min)
            if marked < 0 and "float" in roles.inputs[name].dtype
            else marked
        )
        pairs = [(0, max(marked, lowest)), (marked, 0)] if marked < 0 else [(marked, 0), (0, marked)]
    elif is_named and values <= {0, 1}:
        pairs = [(1, 0), (0, 1), *[(0, ADDED_TO_HIDE)] * ("float" in roles.inputs[name].dtype)]
    else:
        return None
    positions = roles.positions if roles.positions in derived else None
    readings = [Masking(name, keep, hide, followers, positions) for keep, hide in pairs]
    if probe is None:
        return readings[0]
    if (chosen := probe.choose(readings, _fixed_length(given, readings[0]))) or not is_named:
        return chosen
    if name in derived:
        return readings[0]
    return next((each for each in readings if _hides_filler(each, given.samples)), None)


def _two_values(given: _GivenRows, name: str) -> set[float]:
    """The input's values, if they are 0 and one other at most. Else none."""
    values: set[float] = set()
    for row in given:
        values.update(np.unique(row[name]).astype(float).tolist())
        if len(values - {0}) > 1:
            return set()
    return values


def _hides_filler(masking: Masking, rows: list[Feeds]) -> bool:
    """Where the model does not tell, the data may: what is padding is the same everywhere."""
    name = max((name for name in masking.followers if name != LABEL), key=lambda name: len(np.unique(rows[0][name])))
    hidden = np.concatenate([row[name][0, ~masking.real(row)].ravel() for row in rows])
    return len(np.unique(hidden)) <= 1 and all(masking.real(row).any() for row in rows)


def _fixed_length(given: _GivenRows, masking: Masking) -> int | None:
    shapes = (given.roles.inputs[name].shape for name in masking.padding if name != LABEL)
    return next((shape[1] for shape in shapes if shape and isinstance(shape[1], int)), None)


@dataclass
class _Survey:
    """What all of the rows show. The lists hold a few examples."""

    right: list[Feeds] = field(default_factory=list)
    left: list[Feeds] = field(default_factory=list)
    shortest: Feeds = field(default_factory=dict)
    hides_tokens: bool = False
    """Whether the mask hides more than padding: gaps, or other tokens than the pad token, as ColBERT's [MASK]."""


def _survey(given: _GivenRows, masking: Masking) -> _Survey | None:
    survey, fixed, stored = _Survey(), _fixed_length(given, masking), given.stored
    shortest = given.sizes[masking.name][:, 1].argmin()
    for at, row in enumerate(given):
        real = masking.real(row := given.marked(row, masking))
        if not real.any():
            if masking.name != given.roles.mask:
                return None
            raise given.refused(at, masking.name, f"it hides every token, as only {masking.keep:g} keeps one")
        if fixed and len(real) > fixed and (length := len(masking.span(row))) > fixed:
            raise given.refused(at, next(iter(masking.followers)), f"it has {length} tokens")
        if at == shortest:
            survey.shortest = row
        for examples, is_padded in ((survey.left, not real[0]), (survey.right, not real[-1])):
            if is_padded and len(examples) < PROBED_ROWS:
                examples.append(row)
        survey.hides_tokens |= not real[masking.span(row)].all()
        if stored.pad_id is not None and stored.token_ids in masking.followers:
            survey.hides_tokens |= bool((row[stored.token_ids][0, ~real] != stored.pad_id).any())
    return survey


def _settle(given: _GivenRows, masking: Masking, survey: _Survey, probe: MaskProbe | None, outputs: str | None) -> Ref:
    stored, lengths, fixed = given.stored, given.sizes[masking.name][:, 1], _fixed_length(given, masking)
    examples = survey.left + survey.right
    is_padded = bool(examples)
    left = bool(survey.left) if is_padded else stored.pads_left

    def fitted(row: Feeds) -> Feeds:
        row = given.marked(row, masking)
        is_whole = fixed in (None, row[masking.name].shape[1])
        return row if is_whole else masking.padded(masking.trimmed(row), fixed or 0, left=left)

    if not is_padded and (length := fixed or int(lengths.max())) > lengths.min():
        examples = [masking.padded(survey.shortest, length, left=left)]
    elif fixed:
        examples = [masking.padded(masking.trimmed(row), fixed, left=left) for row in examples]
    is_idle = not fixed and (probe is None or all(probe.trims_freely(masking, row) for row in examples))
    is_hidden = is_idle or probe is None or all(probe.leak(masking, row) <= NO_LEAK for row in examples)
    is_read = outputs == "read" or bool(
        not outputs and survey.hides_tokens and probe and probe.answers_each_token(masking, fitted(survey.shortest))
    )
    # Texts are padded in use, whatever that does to the outputs. Other rows then share a batch with their like.
    pads = stored.batched and not fixed and (is_idle or (stored.is_text and stored.pad_id is not None))
    padding = masking.padding if pads else {}
    stored = stored.model_copy(
        update={
            "inputs": tuple(each.model_copy(update={"padding": padding.get(each.name)}) for each in stored.inputs),
            "label": stored.label and stored.label.model_copy(update={"padding": padding.get(LABEL)}),
            "mask": masking.name if is_hidden and not is_read else None,
            "mask_values": (masking.keep, masking.hide),
            "pads_left": left,
        }
    )
    # Reading took 1 for a real token, in the mask or the positions that it made.
    is_respelled = (masking.keep, masking.hide) != (1, 0) and (masking.positions or masking.name in stored.derived)
    if is_respelled or (fixed and (lengths != fixed).any()):
        stored = stored.model_copy(update=given.rewritten(fitted))
    if is_padded and stored.mask:
        trimmed = given.rewritten(lambda row: masking.trimmed(fitted(row))) if is_idle else {}
        stored = stored.model_copy(update={"given": stored.put(given.store), **trimmed})
    return stored.put(given.store)
