"""The user's data into the store."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from calibrant.config.reading import ReadOptions
from calibrant.data.arrays import ArrayTable, column_of, open_npy, open_npz
from calibrant.data.arrow import open_arrow, open_parquet
from calibrant.data.layout import Layout
from calibrant.data.rows import RowMaker, Sample
from calibrant.data.stored import StoredRows, put_index
from calibrant.data.tables import UNNAMED
from calibrant.data.writing import RowWriter
from calibrant.graph.signature import Signature
from calibrant.store.store import Ref, Store, file_digest
from pathlib import Path


def locate_data(spec: str, *, options: ReadOptions) -> list[Path]:
    return [Path(spec)]


def data_digest(data: Any, *, model: str | None, options: ReadOptions) -> str | None:
    return file_digest(Path(data)) if isinstance(data, str | Path) else None


def load_data(
    store: Store,
    data: Any,
    *,
    signature: Signature,
    model: str | None = None,
    options: ReadOptions = ReadOptions(),
    metric: str = "auto",
) -> Ref:
    layout = Layout(signature, options.batched)
    if isinstance(data, Mapping):
        table = ArrayTable(
            "data",
            {
                k: column_of(np.asarray(v))
                if not isinstance(v, list)
                else column_of(np.zeros(len(v)))._replace(rows=v.__iter__)
                for k, v in data.items()
            },
        )
    else:
        table = {".npy": open_npy, ".npz": open_npz, ".parquet": open_parquet, ".arrow": open_arrow}[Path(data).suffix](
            Path(data)
        )
    made = {}

    def write(path):
        with path.open("wb") as file:
            made["w"] = writer = RowWriter(file, len(layout.inputs))
            for record in table.read(table.columns):
                cells = record.cells
                sample = Sample(
                    {
                        n: cells[n] if n in cells else cells[UNNAMED]
                        for n in layout.inputs
                        if n in cells or UNNAMED in cells
                    },
                    np.asarray(cells["label"], float) if "label" in cells else None,
                )
                if "m" not in made:
                    made["m"] = RowMaker(layout, sample, None)
                writer.add(record, [made["m"].make(sample)])

    content = store.put_file(write, ".bin")
    writer, maker = made["w"], made["m"]
    inputs, label = maker.fields()
    return StoredRows(
        content=content,
        index=put_index(store, writer.index()),
        sources=store.put_bytes("\0".join(writer.sources).encode(), ".bin"),
        inputs=inputs,
        label=label,
        whole_labels=writer.whole_labels,
        batched=maker.batched,
        fixed_batch=layout.fixed_batch if maker.batched else None,
        mask=maker.mask,
        token_ids=layout.token_ids,
        paired=False,
        notes=(),
    ).put(store)
