"""Columns that a file's folders give: its class, or the values that it is partitioned by."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from urllib.parse import unquote

from calibrant.data.formats.npy import ArrayTable, Column
from calibrant.data.formats.table import Table, TableRow, find_column, is_blank, plain_name, quoted

HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_SPLIT = re.compile(
    r"(data|train(ing)?|test(ing)?|val(id(ation)?)?|dev|eval|calib(ration)?|shard|part|fold|batch|sample)[-_]?\d*"
)


class WithColumns(Table):
    """A table, and columns that are the same in all its rows."""

    def __init__(self, table: Table, cells: Mapping[str, str | None]) -> None:
        super().__init__(table.origin)
        self._table, self._cells = table, dict(cells)
        self.columns = (*table.columns, *cells)
        self.texts, self.images, self.clips = table.texts, table.images, table.clips
        self.has_single_values, self.length, self.notes = table.has_single_values, table.length, table.notes
        self.is_plain_text, self.is_in_input_order = table.is_plain_text, table.is_in_input_order

    @property
    def files(self) -> list[Path]:
        return self._table.files

    def count_rows(self) -> int:
        return self._table.count_rows()

    def read(self, columns: Sequence[str]) -> Iterator[TableRow]:
        for record in self._table.read([name for name in columns if name not in self._cells]):
            is_empty = all(map(is_blank, record.cells.values()))
            yield record._replace(cells=record.cells | (dict.fromkeys(self._cells) if is_empty else self._cells))


def with_columns(table: Table, cells: Mapping[str, str | None]) -> Table:
    """The table's own columns win."""
    cells = {name: cell for name, cell in cells.items() if not find_column(table.columns, name)}
    if not cells or not table.columns:
        return table
    if not isinstance(table, ArrayTable):
        return WithColumns(table, cells)
    # Among arrays that are told by their places, one more would shift the others.
    if len(table.columns) == 1 or not table.is_in_input_order:
        table.arrays = {**table.arrays, **{name: _constant(cell) for name, cell in cells.items()}}
        table.columns, table.may_name_classes = tuple(table.arrays), True
    return table


def partitions_of(name: str, wanted: Collection[str]) -> dict[str, str | None]:
    """From folders such as `label=cat`, as Spark and Arrow write them."""
    pairs = [folder.split("=", 1) for folder in name.split("/")[:-1] if "=" in folder]
    return {key: None if value == HIVE_NULL else unquote(value) for key, value in pairs if plain_name(key) in wanted}


def folder_classes(names: Sequence[str]) -> tuple[dict[str, str], tuple[str, ...]]:
    """Each file's class, where they lie in several folders of their own, and a note where only some do."""
    levels = defaultdict(set)
    for name in names:
        for depth, folder in enumerate(name.split("/")[:-1]):
            levels[depth].add(folder.casefold())
    # Beside `test`, `train` is a split. Beside `bus`, it is a class.
    splits = {depth for depth, folders in levels.items() if all(map(_SPLIT.fullmatch, folders))}
    classes = {name: _class_of(name, splits) for name in names}
    if len(set(classes.values()) - {""}) < 2:
        return {}, ()
    if outside := next((name for name in names if not classes[name]), None):
        return {}, (f"The folders were not taken for classes, since {quoted(outside)} lies in none of them.",)
    return classes, ()


def _class_of(name: str, splits: Collection[int]) -> str:
    """The innermost folder that could be one."""
    for depth, folder in reversed(list(enumerate(name.split("/")[:-1]))):
        key, is_partition, value = folder.partition("=")
        if is_partition and plain_name(key) == "label":
            return unquote(value)
        if not is_partition and depth not in splits and folder.casefold() not in ("images", "audio", "clips"):
            return folder
    return ""


def _constant(cell: str | None) -> Column:
    return Column((), lambda: iter(()), lambda: cell)
