"""A table with a query and all of its passages in each row, as one with a passage and its relevance in each."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from calibrant.data.formats.table import Table, TableRow, find_column, is_blank, plain_name
from calibrant.errors import InputError

QUERIES = ("query", "question", "anchor")
RELEVANT = ("positive", "positives", "pos", "positive_passages")
IRRELEVANT = ("negative", "negatives", "neg", "negative_passages")
SINGLE = ("passage", "document", "answer", "context")
LISTS = ("passages", "documents", "docs")
GRADES = ("labels", "label", "relevance", "scores", "score", "is_selected")


class Candidates(Table):
    columns = ("query", "passage", "label")
    texts = ("query", "passage")

    def __init__(self, table: Table, query: str, passages: dict[str, int | None], grades: str | None) -> None:
        """`passages` has the relevance of each column's texts, or None where each text has its own."""
        super().__init__(table.origin)
        self._table, self._query, self._passages, self._grades = table, query, passages, grades
        self.notes = table.notes

    def read(self, columns: Sequence[str]) -> Iterator[TableRow]:
        self._table.first_row = self.first_row
        for record in self._table.read([self._query, *self._passages, *filter(None, [self._grades])]):
            for column, grade in self._passages.items():
                for passage, label in self._graded(record, column, grade):
                    text = passage.get("text") if isinstance(passage, Mapping) else passage
                    yield record._replace(cells={"query": record.cells[self._query], "passage": text, "label": label})

    def _graded(self, record: TableRow, column: str, grade: int | None) -> Iterator[tuple[Any, Any]]:
        passages, grades = record.cells[column], record.cells.get(self._grades or "")
        if isinstance(passages, Mapping) and "passage_text" in passages:  # MS MARCO
            passages, grades = passages["passage_text"], passages.get("is_selected")
        passages = _as_list(passages)
        grades = _as_list(grades) if grade is None else [grade] * len(passages)
        if len(grades) != len(passages):
            raise InputError(
                f"{self.where(record, column)}: it has {len(passages)} passages and {len(grades)} labels. "
                "Give a list of `labels`, with the relevance of each."
            )
        return zip(passages, grades, strict=True)


def with_one_passage_a_row(table: Table) -> Table:
    """The table itself, if it is so already or its columns' names are unknown."""
    query = find_column(table.columns, *QUERIES)
    grades = find_column(table.columns, *GRADES)
    if query and (relevant := find_column(table.columns, *RELEVANT, *(() if grades else SINGLE))):
        others = [name for name in table.columns if plain_name(name).rstrip("_0123456789") in IRRELEVANT]
        return Candidates(table, query, {relevant: 1, **dict.fromkeys(others, 0)}, None)
    if query and (passages := find_column(table.columns, *LISTS)):
        return Candidates(table, query, {passages: None}, grades)
    return table


def _as_list(cell: Any) -> list[Any]:
    is_list = isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) > 0
    return list(cell) if is_list else [] if is_blank(cell) else [cell]
