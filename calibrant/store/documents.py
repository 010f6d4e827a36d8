"""JSON documents and Parquet tables in the store. Each carries the format's version."""

from typing import Self

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import Field

from calibrant.records import Record, Ref
from calibrant.store.objects import Store

FORMAT_VERSION = 1


class Document(Record):
    """A JSON artifact. Any `Ref` in it is a member: kept, and checked, along with it."""

    format_version: int = Field(default=FORMAT_VERSION, le=FORMAT_VERSION)

    def put(self, store: Store) -> Ref:
        return store.put_bytes(self.model_dump_json(indent=1).encode(), ".json")

    @classmethod
    def get(cls, store: Store, ref: Ref) -> Self:
        return cls.model_validate_json(store.path(ref).read_bytes())


def put_table(store: Store, table: pa.Table) -> Ref:
    versioned = table.replace_schema_metadata({"format_version": str(FORMAT_VERSION)})
    return store.put_file(lambda path: pq.write_table(versioned, path, use_dictionary=False), ".parquet")


def get_table(store: Store, ref: Ref) -> pa.Table:
    # `read_table` would import pandas and the dataset engine.
    with pq.ParquetFile(store.path(ref)) as file:
        return file.read(use_threads=False)
