"""Tables as samples: each row's values by the model's inputs."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np

from calibrant.arrays import Array
from calibrant.config.metrics import MetricSpec
from calibrant.config.reading import ReadOptions
from calibrant.data.formats.npy import ArrayTable
from calibrant.data.formats.numbers import with_nan
from calibrant.data.formats.table import CellError, Table, TableRow, is_blank, listed, quoted
from calibrant.data.prepare.audio import AudioPreparer
from calibrant.data.prepare.binding import Binding, bind
from calibrant.data.prepare.boxes import BoxReader
from calibrant.data.prepare.companions import Companions, may_hide_padding
from calibrant.data.prepare.features import as_feature, check_same_features
from calibrant.data.prepare.feeds import Sample
from calibrant.data.prepare.images import PIXEL_MASK, ImagePreparer
from calibrant.data.prepare.input_roles import InputRoles, describe
from calibrant.data.prepare.labels import Labels
from calibrant.data.prepare.tensors import as_feed, as_type, feed_shape
from calibrant.data.prepare.text import TextEncoder, TokenPadding, as_text
from calibrant.data.prepare.words import Tags, as_words
from calibrant.errors import InputError
from calibrant.progress import track


class SampleReader:
    def __init__(self, roles: InputRoles, companions: Companions, options: ReadOptions, metric: MetricSpec) -> None:
        self._roles, self._companions, self._options, self._metric = roles, companions, options, metric
        for setting, names in (("constants", options.constants), ("columns", options.columns)):
            if unknown := [name for name in names if name not in roles.inputs]:
                raise InputError(
                    f"reading.{setting} names {listed(unknown)}, but the model's inputs are {listed(roles.inputs)}."
                )
        self._constants = {name: self._constant(name, value) for name, value in options.constants.items()}
        self._bindings: dict[object, Binding] = {}
        self._preparers: dict[str, ImagePreparer] = {}
        self._listeners: dict[str, AudioPreparer] = {}
        self._tags: Tags | None = None
        self.labels = Labels(options, roles, metric)
        self.reads_windows = False
        self.features: dict[str, tuple[str, ...]] = {}
        """The first table's."""

    @property
    def notes(self) -> list[str]:
        notes = [note for listener in self._listeners.values() for note in listener.notes]
        return [*notes, self._tags.unused] if self._tags and self._tags.unused else notes

    def binding(self, table: Table) -> Binding:
        key = (type(table), table.columns, table.texts, table.images, table.clips)
        if key not in self._bindings:
            self._bindings[key] = bind(table, self._roles, self._options, self._metric)
            for name, columns in self._bindings[key].features.items():
                check_same_features(table, columns, self.features.setdefault(name, columns))
        return self._bindings[key]

    def count_rows(self, table: Table) -> int:
        """Without preparing them. Windows of running text are not counted."""
        binding = self.binding(table)
        if table.is_plain_text and binding.text and self._is_running_text:
            return 0
        return 1 if isinstance(table, ArrayTable) and self._is_one_feed(table, binding) else table.count_rows()

    def padding(self, table: Table) -> TokenPadding:
        has_tokenizer = (self.binding(table).text or may_hide_padding(table)) and self._companions.tokenizer
        return self._encoder.padding if has_tokenizer else TokenPadding()

    def read(self, table: Table) -> Iterator[tuple[TableRow, list[Sample]]]:
        """One sample for each row, two for a pair of texts that are read apart, and none for a blank text."""
        binding = self.binding(table)
        if binding.tagged and binding.label:
            self._tags = Tags(table, binding.label, self._companions, self._options, self._metric)
            if self._metric.labels != "token classes" and not self._tags.unused:
                self.labels.ragged = "tags"
        whole = isinstance(table, ArrayTable) and self._is_one_feed(table, binding)
        records = (table.read_whole if isinstance(table, ArrayTable) and whole else table.read)(binding.columns)
        if table.is_plain_text and binding.text and self._is_running_text:
            self.reads_windows = True
            for record, values in self._encoder.windows(records, binding.text[0]):
                yield record, [Sample(self._constants | values, None)]
            return
        for record in track(records, f"Reading {table.name}", table.length) if table.length else records:
            if binding.clips and not all(map(is_blank, record.cells.values())):
                yield from self._windows(table, record, binding)
                continue
            is_empty = (binding.text or table.is_plain_text) and all(map(is_blank, record.cells.values()))
            yield record, [] if is_empty else self._samples(table, record, binding)

    def _windows(self, table: Table, record: TableRow, binding: Binding) -> Iterator[tuple[TableRow, list[Sample]]]:
        """Each window of a clip is a row. A label stays with the first one."""
        (name, column), audio = next(iter(binding.clips.items())), self._options.audio
        if name not in self._listeners:
            self._listeners[name] = AudioPreparer(name, self._roles, audio, self._companions.preprocessor)
        most = 1 if binding.label else max(1, audio.max_clips // (table.length or 1))
        whole = bool(binding.label) and self._metric.labels == "text"
        others = self._samples(table, record, binding)
        try:
            for values in self._listeners[name].windows(record.cells[column], most=most, whole=whole):
                yield record, [sample._replace(values=values | sample.values) for sample in others]
        except CellError as error:
            raise InputError(f"{table.where(record, column)}: {error}.") from None

    def _samples(self, table: Table, record: TableRow, binding: Binding) -> list[Sample]:
        def cell[Value](column: str, convert: Callable[[Any], Value]) -> Value:
            try:
                return convert(record.cells[column])
            except CellError as error:
                raise InputError(f"{table.where(record, column)}: {error}.") from None

        values, ports = dict(self._constants), self._roles.inputs
        for name, column in binding.tensors.items():
            values[name] = with_nan(record.cells[column]) if ports[name].imputed else record.cells[column]
        for name, columns in binding.features.items():
            values[name] = [cell(column, partial(as_feature, port=ports[name])) for column in columns]
        pictures = {name: cell(column, self._preparer(name).read) for name, column in binding.images.items()}
        for name, picture in pictures.items():
            values[name] = picture.values
            if PIXEL_MASK in ports and PIXEL_MASK not in values:
                values[PIXEL_MASK] = self._preparer(name).mask(picture, ports[PIXEL_MASK])
        label, read_label = None, partial(self.labels.read, place=partial(table.where, record, binding.label))
        if binding.in_words:
            words = cell(binding.text[0], as_words)
            encoded, starts = cell(binding.text[0], lambda _: self._encoder.encode_words(words))
            values |= encoded
            if binding.tagged and binding.label and (tags := self._tags) and not tags.unused:
                length = len(encoded[self._roles.token_ids or ""])
                label = cell(binding.label, lambda given: read_label(tags.align(given, len(words), starts, length)))
        if binding.label and self.labels.ragged == "boxes":
            at = next((picture.placement for picture in pictures.values()), None)
            label = cell(
                binding.label, lambda given: None if is_blank(given) else read_label(self._boxes.read(given, at))
            )
        elif binding.label and not binding.tagged:
            label = cell(binding.label, read_label)
        if not binding.text or binding.in_words:
            return [Sample(values, label, pictures)]
        texts = [cell(column, as_text) for column in binding.text]
        try:
            inputs = [[text] for text in texts] if binding.separate else [texts]
            return [Sample(values | self._encoder.encode(parts), label, pictures) for parts in inputs]
        except CellError as error:
            raise InputError(f"{table.where(record, binding.text[0])}: {error}.") from None

    def _is_one_feed(self, table: ArrayTable, binding: Binding) -> bool:
        """Whether one file or item among many is a single sample, and not a batch to take apart."""
        roles = self._roles
        if not table.may_be_one_feed or binding.features:
            return False
        if any(
            table.arrays[column].shape for column in (*binding.text, *binding.images.values(), *binding.clips.values())
        ):
            return False
        for name, column in binding.tensors.items():
            shape, declared = table.arrays[column].shape, roles.inputs[name].shape
            if shape and roles.divisible:
                if declared is None or len(shape) >= len(declared) > 0:
                    return False
                declared = declared and (1, *declared[1:])
            if feed_shape(shape, declared) is None and len(shape) > len(declared or ()) - roles.divisible:
                return False
        return True

    @cached_property
    def _boxes(self) -> BoxReader:
        return BoxReader(self.labels.number_of(self._companions), by_id=self._options.category_ids)

    @cached_property
    def _encoder(self) -> TextEncoder:
        return TextEncoder(self._companions, self._roles, self._options)

    @property
    def _is_running_text(self) -> bool:
        if self._options.windows is not None:
            return self._options.windows
        return self._metric.running_text or self._encoder.predicts_tokens

    def _preparer(self, name: str) -> ImagePreparer:
        if name not in self._preparers:
            port = self._roles.inputs[name]
            self._preparers[name] = ImagePreparer(port, self._options.image, self._companions.preprocessor)
        return self._preparers[name]

    def _constant(self, name: str, value: float | tuple[float, ...]) -> Any:
        """One number fills the input's shape, with 1 for each free axis."""
        port = self._roles.inputs[name]
        shape = port.shape
        if shape and self._roles.batched:
            shape = (1, *shape[1:])
        sizes = [size if isinstance(size, int) else 1 for size in shape or ()]
        array: Array = np.array(value) if isinstance(value, tuple) else np.full(sizes, value)
        try:
            return as_feed(as_type(array, port), shape)
        except CellError as error:
            raise InputError(f"reading.constants, {quoted(name)}: {error}. The model takes {describe(port)}.") from None
